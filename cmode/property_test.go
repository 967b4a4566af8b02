package cmode_test

import (
	"errors"
	"flag"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
)

func TestMain(m *testing.M) {
	// The same sequences in every run, unless the command line says otherwise.
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "100"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// As in Slurm, a GPU is one job's at a time. Three jobs run at once.
var slots = [][]int{{0, 1}, {2}, {3}}

const gpuCount = 4

// running is the model's view of a live step.
type running struct {
	*step
	worker *cmode.Node
	depth  int
	mode   nvidia.Mode
	gpus   []int // those on which a task of it runs
}

type job struct {
	id    uint32
	gpus  []int
	live  []*running
	steps uint32
}

// expected is the whole model.
func (j *job) expected(gpu int, restore nvidia.Mode) nvidia.Mode {
	mode, depth := restore, -1
	for _, r := range j.live {
		if slices.Contains(r.gpus, gpu) && r.depth > depth {
			mode, depth = r.mode, r.depth
		}
	}
	return mode
}

type machine struct {
	*host
	jobs    []*job
	lastJob uint32
	restore [gpuCount]nvidia.Mode
	seen    map[nvidia.GPU]bool // each card, at each device where it has been
	// Why a GPU may be wrong: a mishap or a death has not been repaired, or something else changed it.
	unmended, meddled [gpuCount]bool
	fates             []string
	left              []int
	// What has befallen each GPU in this round.
	driverFailed, writeFailed [gpuCount]bool
}

// mishaps gives each GPU a fate: one failed call of the driver, a full /run, or a death of
// its workers, after which nothing they do has any effect. Most fates never come.
func (m *machine) mishaps(t *rapid.T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fates = rapid.SliceOfN(rapid.SampledFrom([]string{"error", "full", "death"}), gpuCount, gpuCount).Draw(t, "fates")
	m.left = rapid.SliceOfN(rapid.IntRange(0, 25), gpuCount, gpuCount).Draw(t, "calls and writes before them")
	m.driverFailed, m.writeFailed = [gpuCount]bool{}, [gpuCount]bool{}
}

func (m *machine) attempt(gpu int, spared string, failed *[gpuCount]bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if gpu < 0 || m.fates == nil || m.fates[gpu] == spared {
		return nil
	}
	if m.left[gpu]--; m.left[gpu] == -1 || m.fates[gpu] != "error" && m.left[gpu] < 0 {
		failed[gpu] = true
		return errDriver
	}
	return nil
}

func (m *machine) driverFault(method string, gpu int) error {
	if method == "Describe" { // any job's worker may ask that of any GPU, in no fixed order
		return nil
	}
	return m.attempt(gpu, "full", &m.driverFailed)
}

func (m *machine) writeFault(gpu int) error { return m.attempt(gpu, "error", &m.writeFailed) }

// An act runs beside those of the other jobs. What it returns judges it afterwards.
type act func() (judge func())

func (m *machine) struck(gpus []int) bool {
	return slices.ContainsFunc(gpus, func(gpu int) bool { return m.driverFailed[gpu] || m.writeFailed[gpu] })
}

func (m *machine) beginStep(t *rapid.T, j *job) *running {
	if len(j.live) == 0 {
		m.lastJob++
		j.id = m.lastJob
	}
	depth := rapid.IntRange(0, 2).Draw(t, "depth")
	if slices.ContainsFunc(j.live, func(r *running) bool { return r.depth == depth }) {
		depth = 2 // a job has one step of each other kind
	}
	j.steps++
	r := &running{
		step: m.begin(j.id, []uint32{claims.ExternStep, claims.BatchStep, j.steps}[depth]), worker: m.node(j.gpus...),
		depth: depth, mode: rapid.SampledFrom(allModes).Draw(t, "mode"),
	}
	j.live = append(j.live, r)
	return r
}

// start is a step's start on some of the job's GPUs. Without a mode, it asks for nothing.
func (r *running) start(j *job, gpus []int, mode nvidia.Mode) error {
	r.cgroups = [][]int{gpus}
	_, err := r.ask(r.worker, r.grant([]string{"0", "0,1"}[len(j.gpus)-1]), mode)
	return err
}

func (m *machine) claim(t *rapid.T, j *job) act {
	r := m.beginStep(t, j)
	gpus := rapid.SliceOfNDistinct(rapid.SampledFrom(j.gpus), 1, len(j.gpus), rapid.ID).Draw(t, "GPUs")
	overrules := slices.ContainsFunc(j.live, func(other *running) bool {
		// Only the extern step, which has no task, may wait behind a step inside it.
		return (other.depth == r.depth || other.depth > r.depth && r.depth > 0) && other.mode != r.mode &&
			slices.ContainsFunc(gpus, func(gpu int) bool { return slices.Contains(other.gpus, gpu) })
	})
	return func() func() {
		err := r.start(j, gpus, r.mode)
		if err != nil {
			m.end(j, r)
		}
		return func() {
			if !m.struck(gpus) || overrules {
				require.Equal(t, overrules, err != nil, "%v", err)
			}
			if err == nil {
				r.gpus = gpus
				require.True(t, r.depth == 0 || m.driver.Peek(gpus[0]) == r.mode, "a task has the mode that it asked for")
				m.mustBeRight(t, j, gpus, "as the task starts")
			}
		}
	}
}

func (m *machine) mustBeRight(t *rapid.T, j *job, gpus []int, when string) {
	for _, gpu := range gpus {
		require.Equal(t, j.expected(gpu, m.restore[gpu]), m.driver.Peek(gpu), "GPU %d %s", gpu, when)
		m.unmended[gpu], m.meddled[gpu] = false, false
	}
}

func (m *machine) end(j *job, r *running) []error {
	j.live = slices.DeleteFunc(j.live, func(other *running) bool { return other == r })
	defer r.die()
	return r.worker.Release(r.Step)
}

func (m *machine) release(t *rapid.T, j *job, r *running) act {
	if rapid.Bool().Draw(t, "the worker was killed") {
		r.worker = m.node(j.gpus...)
	}
	return func() func() {
		failures := m.end(j, r)
		return func() {
			require.True(t, m.struck(j.gpus) || len(failures) == 0, "%v", failures)
			m.mustBeRight(t, j, slices.DeleteFunc(r.gpus, func(gpu int) bool { return m.driverFailed[gpu] || m.meddled[gpu] }), "after a release")
		}
	}
}

func (m *machine) kill(j *job, r *running) act {
	return func() func() {
		j.live = slices.DeleteFunc(j.live, func(other *running) bool { return other == r })
		r.die()
		return func() {
			for _, gpu := range r.gpus {
				m.unmended[gpu] = true
			}
		}
	}
}

func (m *machine) askNothing(t *rapid.T, j *job) act {
	r := m.beginStep(t, j)
	return func() func() {
		err := r.start(j, j.gpus, "")
		m.end(j, r)
		return func() {
			require.True(t, err == nil || m.struck(j.gpus), "%v", err)
			m.mustBeRight(t, j, slices.DeleteFunc(slices.Clone(j.gpus), func(gpu int) bool {
				return m.driverFailed[gpu] || m.meddled[gpu]
			}), "as a step without a request starts")
		}
	}
}

func (m *machine) draw(t *rapid.T, j *job) act {
	kind := rapid.SampledFrom([]string{"claim", "claim", "release", "kill", "epilog", "ask nothing"}).Draw(t, "act")
	switch {
	case kind == "epilog":
		return func() func() {
			_, drain := m.epilog(j.id)
			return func() { require.False(t, drain) }
		}
	case kind == "ask nothing":
		return m.askNothing(t, j)
	case kind == "claim" || len(j.live) == 0:
		return m.claim(t, j)
	}
	r := j.live[rapid.IntRange(0, len(j.live)-1).Draw(t, "step")]
	if kind == "kill" {
		return m.kill(j, r)
	}
	return m.release(t, j, r)
}

// round has each job do one thing, all at once.
func (m *machine) round(t *rapid.T) {
	var acts []act
	for _, j := range m.jobs {
		acts = append(acts, m.draw(t, j))
	}
	m.mishaps(t)
	judges := make(chan func())
	for _, act := range acts {
		go func() { judges <- act() }()
	}
	all := []func(){<-judges, <-judges, <-judges}
	m.fates = nil
	for gpu, failed := range m.driverFailed {
		m.unmended[gpu] = m.unmended[gpu] || failed
	}
	for _, judge := range all {
		judge()
	}
}

func (m *machine) meddle(t *rapid.T) {
	j := rapid.SampledFrom(m.jobs).Draw(t, "job")
	gpu := rapid.SampledFrom(j.gpus).Draw(t, "GPU")
	if m.settings.Default == config.Previous && j.expected(gpu, m.restore[gpu]) == m.restore[gpu] {
		t.Skip("under default=previous, the mode of a GPU that no claim has changed is not ours")
	}
	m.driver.Poke(gpu, rapid.SampledFrom(allModes).Draw(t, "mode"))
	m.meddled[gpu] = true
}

// repair is what an administrator does to a node whose jobs have ended: a reload of the driver,
// after which two cards have swapped their devices, one is new, or one has MIG for a while.
func (m *machine) repair(t *rapid.T) {
	kind := rapid.SampledFrom([]string{"swap", "replace", "MIG"}).Draw(t, "repair")
	at := rapid.Permutation([]int{0, 1, 2, 3}).Draw(t, "devices")
	for _, card := range m.driver.GPUs {
		m.seen[card] = true
	}
	old := m.driver.GPUs
	if kind == "swap" && (m.seen[nvidia.GPU{Device: at[0], UUID: old[at[1]].UUID}] || m.seen[nvidia.GPU{Device: at[1], UUID: old[at[0]].UUID}]) {
		t.Skip("a card that comes back may find its own record")
	}
	m.endAll()
	m.reload(func(gpus []nvidia.GPU) {
		switch kind {
		case "swap":
			gpus[at[0]].UUID, gpus[at[1]].UUID = gpus[at[1]].UUID, gpus[at[0]].UUID
		case "replace":
			gpus[at[0]].UUID += "+"
		case "MIG":
			gpus[at[0]].MIG = true
		}
	})
	for gpu, card := range m.driver.GPUs {
		record, _ := m.node().Store.Load(gpu)
		recorded := record.Claims != nil && !card.MIG
		differs := func(c claims.Claim) bool { return c.Mode != record.Restore }
		wasChanged := record.Confirmed != record.Restore || slices.ContainsFunc(record.Claims, differs)
		if m.settings.Default == config.Previous && (!recorded || !wasChanged || card != old[gpu]) {
			m.restore[gpu] = nvidia.Shared
		}
		m.unmended[gpu], m.meddled[gpu] = recorded, !recorded
	}
	if kind == "MIG" {
		m.nextJobs(t)
		record, _ := m.node().Store.Load(at[0])
		require.True(t, record.Claims == nil || record.Failure != "", "only a failure keeps a record that a step has looked at")
		repaired := m.driver
		m.reload(func(gpus []nvidia.GPU) { gpus[at[0]].MIG = false })
		for gpu := range gpuCount {
			m.driver.Poke(gpu, repaired.Peek(gpu))
		}
	}
}

func (m *machine) endAll() {
	for _, j := range m.jobs {
		for _, r := range j.live {
			r.die()
		}
		j.live = nil
	}
}

func (m *machine) check(t *rapid.T) {
	for _, j := range m.jobs {
		m.mustBeRight(t, j, slices.DeleteFunc(slices.Clone(j.gpus), func(gpu int) bool { return m.unmended[gpu] || m.meddled[gpu] }), "")
	}
}

// nextJobs starts a step with no request on every GPU, while the driver works.
func (m *machine) nextJobs(t *rapid.T) {
	require.NoError(t, m.runPlain(0, 0, 1, 2, 3))
	m.unmended = [gpuCount]bool{}
	m.check(t)
}

func (m *machine) reset(t *rapid.T) {
	require.NoError(t, m.host.reset())
	m.unmended, m.meddled = [gpuCount]bool{}, [gpuCount]bool{}
}

func TestEachGPUHasItsInnermostLiveClaimsModeOrIsRepairedByItsNextStep(outer *testing.T) {
	rapid.Check(outer, func(t *rapid.T) {
		site := rapid.SampledFrom([]string{"previous", "shared", "exclusive", "prohibited"}).Draw(t, "default")
		m := &machine{host: hostIn(t, outer.TempDir(), "default="+site, 0, 1, 2, 3), seen: map[nvidia.GPU]bool{}}
		m.driver.Fault, m.guard = m.driverFault, m.writeFault
		for _, gpus := range slots {
			m.jobs = append(m.jobs, &job{gpus: gpus})
		}
		for gpu := range gpuCount {
			m.restore[gpu] = m.settings.Default.Or(rapid.SampledFrom(allModes).Draw(t, "mode before"))
			m.driver.Poke(gpu, m.restore[gpu])
		}
		t.Repeat(map[string]func(*rapid.T){
			"round": m.round, "another round": m.round, "a third round": m.round,
			"meddle": m.meddle, "next jobs": m.nextJobs, "reset": m.reset, "repair": m.repair, "": m.check,
		})
		m.endAll()
		m.nextJobs(t)
		m.reset(t)
		require.Empty(t, m.leftovers())
	})
}
