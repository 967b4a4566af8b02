package cmode_test

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

var errDriver = errors.New("GPU is lost")

func lost() error { return errDriver }

func hang() error { time.Sleep(time.Hour); return nil }

func TestInnermostLiveClaimDecides(t *testing.T) {
	h := newHost(t, "", 0)
	job, script, inner := h.begin(1, claims.ExternStep), h.begin(1, claims.BatchStep), h.begin(1, 0)
	require.NoError(t, script.claim(nvidia.Exclusive, 0))
	require.NoError(t, inner.claim(nvidia.Prohibited, 0))
	require.NoError(t, job.claim(nvidia.Shared, 0))
	seen := h.modes()
	for _, s := range []*step{inner, script, job} {
		require.Empty(t, s.end())
		seen += h.modes()
	}
	assert.Equal(t, "PESE", seen)
	assert.Empty(t, h.leftovers())
}

func TestGPUGetsTheSiteDefaultAndNotTheModeItHad(t *testing.T) {
	for args, restored := range map[string]string{"": "E", "default=shared": "S", "default=previous": "P"} {
		h := newHost(t, args, 0)
		h.driver.Poke(0, nvidia.Prohibited)
		s := h.begin(1, 0)
		require.NoError(t, s.claim(nvidia.Shared, 0))
		require.Empty(t, s.end())
		assert.Equal(t, restored, h.modes(), args)
	}
}

func TestRefusedStepChangesNoneOfItsGPUs(t *testing.T) {
	h := newHost(t, "", 0, 1)
	first, second := h.begin(1, 0), h.begin(1, 1)
	defer first.die()
	require.NoError(t, first.claim(nvidia.Shared, 1))
	assert.ErrorContains(t, second.claim(nvidia.Prohibited, 0, 1), "job 1 step 0 (alice) holds it in mode shared")
	assert.Empty(t, second.end())
	assert.Equal(t, []string{"job 1 step 0 (alice): GPU-1 (/dev/nvidia1): exclusive -> shared"}, h.log)
}

func TestStepCannotOverruleAnotherJobsScript(t *testing.T) {
	h := newHost(t, "", 0)
	script, stranger := h.begin(1, claims.BatchStep), h.begin(2, 0)
	defer script.die()
	defer stranger.die()
	require.NoError(t, script.claim(nvidia.Shared, 0))
	assert.ErrorContains(t, stranger.claim(nvidia.Prohibited, 0), "job 1 step batch (alice) holds it")
}

func TestNoRecordIsBelievedInPlaceOfTheDriver(t *testing.T) {
	h := newHost(t, "", 0)
	s, sibling := h.begin(1, 0), h.begin(1, 1)
	defer s.die()
	h.failOn("SetMode", lost)
	require.ErrorIs(t, s.claim(nvidia.Shared, 0), errDriver)
	require.ErrorIs(t, s.claim(nvidia.Shared, 0), errDriver, "a claim alone proves nothing")

	h.driver.Fault = nil
	require.NoError(t, s.claim(nvidia.Shared, 0))
	h.driver.Poke(0, nvidia.Exclusive)
	require.NoError(t, sibling.claim(nvidia.Shared, 0))
	assert.Equal(t, "S", h.modes())
	sibling.die()
}

func TestModeThatADeadStepConfirmedIsCheckedAgain(t *testing.T) {
	h := newHost(t, "", 0)
	dead, next := h.begin(1, 0), h.begin(2, 0)
	defer next.die()
	require.NoError(t, dead.claim(nvidia.Shared, 0))
	dead.die()
	h.driver.Poke(0, nvidia.Exclusive)
	require.NoError(t, next.claim(nvidia.Shared, 0))
	assert.Equal(t, "S", h.modes())
}

func TestChangeThatDoesNotStickFailsTheTask(t *testing.T) {
	h := newHost(t, "", 0)
	h.failOn("Mode", func() error { h.driver.Poke(0, nvidia.Exclusive); return nil })
	s := h.begin(1, 0)
	defer s.die()
	assert.ErrorContains(t, s.claim(nvidia.Shared, 0), "the driver accepted the change, but the mode is exclusive")
}

func TestPartitionsDefaultTellsATaskOnlyAModeThatAllItsGPUsHave(t *testing.T) {
	h := newHost(t, "", 0, 1, 2)
	strong, weak := h.begin(1, 0), h.begin(1, 1)
	defer strong.die()
	defer weak.die()
	require.NoError(t, strong.claim(nvidia.Prohibited, 0))
	weak.cgroups = [][]int{{0}, {1}, {0, 2}}
	var told []any
	for _, result := range weak.launchWith(h.node(), weak.grant("0,1,2"), decide.Ask{Request: config.Request{Mode: nvidia.Shared}, Source: decide.FromPartition}) {
		told = append(told, result.Got.Mode, result.InForce)
	}
	assert.Equal(t, []any{nvidia.Prohibited, true, nvidia.Shared, true, nvidia.Mode(""), false}, told)
}

func TestHungGPUHoldsUpNoOther(t *testing.T) {
	h := newHost(t, "timeout=1", 0, 1)
	s := h.begin(1, 0)
	require.NoError(t, s.claim(nvidia.Shared, 0, 1))
	h.failOn("SetMode", hang)
	assert.EqualError(t, errors.Join(s.end()...), "cannot restore /dev/nvidia0 to exclusive: the driver did not answer within 1s")
	assert.Equal(t, "SE", h.modes())

	failures, _ := h.epilog(2)
	assert.Empty(t, failures, "another job's epilog does not wait for it")
}

func TestOnlyASiteThatDrainsWaitsForAnotherJobsHungRestore(t *testing.T) {
	for args, drains := range map[string]bool{"timeout=1": false, "timeout=1 drain=yes": true} {
		h := newHost(t, args, 0)
		s := h.begin(1, 0)
		require.NoError(t, s.claim(nvidia.Shared, 0))
		s.die()
		h.failOn("Mode", hang)
		failures, drain := h.epilog(2)
		assert.Equal(t, []bool{drains, drains}, []bool{drain, failures != nil})
	}
}

// lock takes a GPU's lock, as another process would. It returns nil if the lock is taken.
func (h *host) lock(device int) *os.File {
	file, err := os.Create(h.path(fmt.Sprintf("gpu%d.lock", device)))
	require.NoError(h.t, err)
	if unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		require.NoError(h.t, file.Close())
		return nil
	}
	return file
}

func TestEpilogWaitsForTheLockOfItsOwnGPU(t *testing.T) {
	for args, drains := range map[string]bool{"timeout=1": false, "timeout=1 drain=yes": true} {
		h := newHost(t, args, 0)
		s := h.begin(1, 0)
		require.NoError(t, s.claim(nvidia.Shared, 0))
		s.die()
		lock := h.lock(0)
		failures, drain := h.epilog(1)
		assert.Len(t, failures, 1)
		assert.Equal(t, drains, drain)
		require.NoError(t, lock.Close())
		require.NoError(t, h.reset())

		s = h.begin(2, 0)
		require.NoError(t, s.claim(nvidia.Shared, 0))
		s.die()
		lock = h.lock(0)
		time.AfterFunc(50*time.Millisecond, func() { _ = lock.Close() })
		failures, _ = h.epilog(2)
		assert.Empty(t, failures)
		assert.Equal(t, "E", h.modes())
	}
}

func TestLocksAreTakenInDeviceOrderWhateverTheDriversOrder(t *testing.T) {
	h := newHost(t, "timeout=1", 1, 0)
	s := h.begin(1, 0)
	defer s.die()
	first := h.lock(0)
	defer runtime.KeepAlive(first)
	assert.ErrorContains(t, s.claim(nvidia.Shared, 0, 1), "cannot set /dev/nvidia0 to shared: another process has kept the GPU locked for 1s")
	assert.NotNil(t, h.lock(1), "the claim holds GPU 1 while it waits for GPU 0")
}

func TestWaitsAtAnEndStayInsideSlurmsLimits(t *testing.T) {
	h := newHost(t, "timeout=3", 0)
	h.slurm = slurmconf.Node{StepLimit: time.Second, EpilogLimit: 2 * time.Second}
	require.Equal(t, cmode.Deadlines{Release: 450 * time.Millisecond, Epilog: 900 * time.Millisecond}, h.node().Deadlines())
	s := h.begin(1, 0)
	require.NoError(t, s.claim(nvidia.Shared, 0))
	h.failOn("SetMode", hang)
	assert.ErrorContains(t, errors.Join(s.end()...), "within 0.4s")
	failures, _ := h.epilog(1)
	assert.ErrorContains(t, errors.Join(failures...), "locked for 0.8s")
}

func TestFailedRestoreDrainsOnlyIfTheSiteAsks(t *testing.T) {
	for args, drains := range map[string]bool{"": false, "drain=yes": true} {
		h := newHost(t, args, 0)
		s := h.begin(1, 0)
		require.NoError(t, s.claim(nvidia.Prohibited, 0))
		h.failOn("SetMode", lost)
		require.Len(t, s.end(), 1)
		failures, drain := h.epilog(1)
		assert.Len(t, failures, 1)
		assert.Equal(t, drains, drain)
		assert.DirExists(t, h.path("steps/"+s.directory), "without it, no later step starts a worker")

		h.driver.Fault = nil
		assert.NoError(t, h.runPlain(2, 0))
		assert.Equal(t, "E", h.modes())
		assert.Empty(t, h.leftovers())
	}
}

func TestStepThatDiesDuringAChangeIsNotForgotten(t *testing.T) {
	h := newHost(t, "", 0)
	script, inner := h.begin(1, claims.BatchStep), h.begin(1, 0)
	require.NoError(t, script.claim(nvidia.Shared, 0))
	require.NoError(t, inner.claim(nvidia.Prohibited, 0))
	h.failOn("SetMode", func() error {
		h.driver.Fault = nil
		script.die()
		return nil
	})
	assert.Empty(t, inner.end())
	h.epilog(1)
	assert.Equal(t, "E", h.modes())
	assert.Empty(t, h.leftovers())
}

func TestJobWideModeComesFromThePrologsNote(t *testing.T) {
	h := newHost(t, "", 0, 1)
	h.slurm.Gres = "gpu"
	job, gpus := h.begin(1, claims.ExternStep), "1"
	noted, err := h.node().Store.ReadNote(1)
	require.NoError(t, err)
	assert.Zero(t, noted)

	require.NoError(t, h.node().Store.WriteNote(1, claims.Noted{Kind: claims.JobNote, Request: config.Request{Mode: nvidia.Shared}, GPUs: &gpus}))
	noted, err = h.node().Store.ReadNote(1)
	require.NoError(t, err)
	require.NoError(t, job.launch(h.node(1), ofJob(*noted.GPUs), noted.Request)[0].Err)
	assert.Equal(t, "ES", h.modes())

	require.NoError(t, os.WriteFile(h.path("job1"), []byte(`{"version":1,"mode":"odd"}`), 0o600))
	_, err = h.node().Store.ReadNote(1)
	assert.ErrorContains(t, err, "job1: it is damaged")
	job.end()
	h.epilog(1)
	assert.Empty(t, h.leftovers())
}

func TestNothingIsClaimedInADirectoryThatOthersCanWrite(t *testing.T) {
	h := newHost(t, "", 0)
	s := h.begin(1, 0)
	defer s.die()
	require.NoError(t, os.Chmod(h.path(""), 0o770))
	assert.ErrorContains(t, s.claim(nvidia.Shared, 0), "must have mode 0700")
	assert.Zero(t, h.driver.Calls())
}

func TestShardGetsNoDaemon(t *testing.T) {
	h := newHost(t, "", 0)
	h.slurm.Gres = "gpu,shard"
	s := h.begin(1, 0)
	defer s.die()
	result := s.launch(h.node(0), s.grant("0", "SLURM_SHARDS_ON_NODE"), config.Request{Mode: nvidia.Exclusive, MPS: true})[0]
	assert.ErrorContains(t, result.Err, "the daemon is for whole GPUs")
}

func TestClaimIsMadeOnlyIfSlurmstepdTakesTheStepsLock(t *testing.T) {
	h := newHost(t, "", 0)
	s := h.begin(1, 0)
	outcome, err := s.ask(h.node(), s.grant("0"), nvidia.Shared)
	require.NoError(t, err)
	assert.True(t, outcome.InForce)
	assert.Equal(t, "S", h.modes())
	assert.Empty(t, s.end())
	s.refuseLock = unix.EPIPE
	assert.ErrorIs(t, s.claim(nvidia.Shared, 0), unix.EPIPE)
	assert.Equal(t, "E", h.modes())
}

func TestEachTaskGetsTheResultOfItsOwnGPU(t *testing.T) {
	h := newHost(t, "", 0, 1)
	h.failOn("SetMode", lost)
	s := h.begin(1, 0)
	defer s.die()
	s.cgroups = [][]int{{0}, {1}}
	results := s.launch(h.node(), s.grant("0,1"), config.Request{Mode: nvidia.Shared})
	assert.ErrorIs(t, results[0].Err, errDriver)
	assert.Equal(t, []string{"/dev/nvidia1"}, results[1].Paths)
	assert.Equal(t, "ES", h.modes())
}

func TestRepairBeforeAStepChangesOnlyThatStepsGPUs(t *testing.T) {
	for name, usable := range map[string][]int{"device cgroup": {1}, "no device cgroup": nil, "the device cgroup has failed": nil} {
		h := newHost(t, "default=exclusive", 0, 1, 2)
		h.slurm.Constrained = name != "no device cgroup"
		dead, next := h.begin(1, 0), h.begin(2, 0)
		_, err := dead.ask(h.node(), dead.grant("0,1,2"), nvidia.Shared)
		require.NoError(t, err)
		dead.die()
		_, err = next.ask(h.node(usable...), next.grant("1"), "")
		require.NoError(t, err)
		assert.Equal(t, "SES", h.modes(), name)

		assert.Empty(t, h.node().ResetRecorded(func() []uint32 { return nil }))
		assert.Equal(t, "EEE", h.modes(), name)
		assert.Empty(t, h.leftovers())
	}
}

func TestReleaseReportsEachCallOfTheDriverThatHangs(t *testing.T) {
	for _, method := range []string{"Describe", "Mode", "SetMode"} {
		h := newHost(t, "timeout=1", 0)
		s := h.begin(1, 0)
		require.NoError(t, s.claim(nvidia.Shared, 0))
		h.failOn(method, hang)
		assert.ErrorContains(t, errors.Join(s.end()...), "the driver did not answer within 1s", method)
		assert.FileExists(t, h.path("gpu0"), method)
	}
}
