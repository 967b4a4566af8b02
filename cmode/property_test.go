package cmode_test

import (
	"errors"
	"flag"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"gpu_cmode/cmode"
)

func TestMain(m *testing.M) {
	// The same sequences in every run, unless the command line says otherwise.
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "500"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// running is the model's view of a live step. As in Slurm, a GPU is one job's at a time.
type running struct {
	*step
	depth int
	mode  cmode.Mode
	gpus  []int // those on which a task of it runs
}

// expected is the whole model.
func expected(live []*running, gpu int, restore cmode.Mode) cmode.Mode {
	mode, depth := restore, -1
	for _, r := range live {
		if slices.Contains(r.gpus, gpu) && r.depth > depth {
			mode, depth = r.mode, r.depth
		}
	}
	return mode
}

// mishaps gives the next worker's dealings with each GPU a fate: a driver call that fails,
// or a death, after which nothing it does has any effect. It reports whether any came true.
func mishaps(t *rapid.T, h *host) (happened func() bool) {
	var mu sync.Mutex
	fatal := rapid.Bool().Draw(t, "fatal")
	// By GPU, since the GPUs' goroutines run in no fixed order. Most fates never come.
	left := rapid.SliceOfN(rapid.IntRange(0, 20), 3, 3).Draw(t, "calls and writes before the mishap")
	struck := false
	act := func(gpu int) error {
		mu.Lock()
		defer mu.Unlock()
		if gpu < 0 {
			return nil
		}
		if left[gpu]--; left[gpu] == -1 || fatal && left[gpu] < 0 {
			struck = true
			return errDriver
		}
		return nil
	}
	h.driver.Fault = func(_ string, gpu int) error { return act(gpu) }
	h.guard = func(path string) error { return act(numberIn(path, "gpu")) }
	return func() bool {
		h.driver.Fault, h.guard = nil, nil
		return struck
	}
}

type machine struct {
	*host
	restore []cmode.Mode
	live    []*running
	job     uint32
	dirty   bool // a mishap has not been mended yet
}

func (m *machine) pick(t *rapid.T) *running {
	if len(m.live) == 0 {
		t.Skip("no step")
	}
	return m.live[rapid.IntRange(0, len(m.live)-1).Draw(t, "step")]
}

func (m *machine) forget(r *running) {
	m.live = slices.DeleteFunc(m.live, func(other *running) bool { return other == r })
}

func (m *machine) beginStep(t *rapid.T) {
	if len(m.live) == 0 {
		m.job++
	}
	depth := rapid.IntRange(0, 2).Draw(t, "depth")
	if depth < 2 && slices.ContainsFunc(m.live, func(r *running) bool { return r.depth == depth }) {
		t.Skip("a job has one such step")
	}
	id := []uint32{cmode.ExternStep, cmode.BatchStep, uint32(len(m.live))}[depth]
	m.live = append(m.live, &running{step: m.begin(m.job, id), depth: depth, mode: rapid.SampledFrom(allModes).Draw(t, "mode")})
}

func (m *machine) startTask(t *rapid.T) {
	r := m.pick(t)
	gpus := rapid.SliceOfNDistinct(rapid.IntRange(0, 2), 1, 3, rapid.ID).Draw(t, "GPUs")
	overrules := slices.ContainsFunc(m.live, func(other *running) bool {
		return other.depth == r.depth && other.mode != r.mode &&
			slices.ContainsFunc(gpus, func(gpu int) bool { return slices.Contains(other.gpus, gpu) })
	})
	happened := mishaps(t, m.host)
	err := r.claim(r.mode, gpus...)
	if struck := happened(); !struck || overrules {
		require.Equal(t, overrules, err != nil, "%v", err)
	}
	if err != nil {
		m.finish(t, r)
		return
	}
	r.gpus = append(r.gpus, gpus...)
	for _, gpu := range gpus {
		require.Equal(t, expected(m.live, gpu, ""), m.driver.Peek(gpu), "GPU %d as the task starts", gpu)
	}
}

func (m *machine) finish(t *rapid.T, r *running) {
	m.forget(r)
	happened := mishaps(t, m.host)
	failures := r.end()
	struck := happened()
	require.True(t, struck || len(failures) == 0, "%v", failures)
	m.dirty = m.dirty || struck
}

func (m *machine) killStep(t *rapid.T) {
	r := m.pick(t)
	m.forget(r)
	r.die()
	m.dirty = true
}

func (m *machine) someEpilog(t *rapid.T) {
	happened := mishaps(t, m.host)
	_, drain := m.epilog(rapid.Uint32Range(0, m.job).Draw(t, "job"))
	m.dirty = happened()
	require.False(t, drain)
}

func (m *machine) check(t *rapid.T) {
	for gpu := 0; gpu < 3 && !m.dirty; gpu++ {
		require.Equal(t, expected(m.live, gpu, m.restore[gpu]), m.driver.Peek(gpu), "GPU %d", gpu)
	}
}

func (m *machine) soundEpilog(t *rapid.T) {
	failures, _ := m.epilog(0)
	require.Empty(t, failures)
	m.dirty = false
	m.check(t)
}

func TestEachGPUHasItsInnermostLiveClaimsModeOrIsMendedByTheNextEpilog(outer *testing.T) {
	rapid.Check(outer, func(t *rapid.T) {
		site := rapid.SampledFrom([]string{"previous", "shared", "exclusive", "prohibited"}).Draw(t, "default")
		m := &machine{host: hostIn(t, outer.TempDir(), "default="+site, 0, 1, 2)}
		for gpu := range 3 {
			mode := m.settings.Default
			if mode == "" {
				mode = rapid.SampledFrom(allModes).Draw(t, "mode before")
			}
			m.restore = append(m.restore, mode)
			m.driver.Poke(gpu, mode)
		}
		t.Repeat(map[string]func(*rapid.T){
			"begin": m.beginStep, "task": m.startTask, "another task": m.startTask, "kill": m.killStep,
			"end": func(t *rapid.T) { m.finish(t, m.pick(t)) }, "epilog": m.someEpilog, "": m.check,
		})
		m.soundEpilog(t)
		for _, r := range m.live {
			r.die()
		}
		m.live = nil
		m.soundEpilog(t)
		for _, path := range m.leftovers() {
			require.Regexp(t, `/gpu\d\.new$`, path, "only a killed first write stays, until the GPU's next")
		}
	})
}
