package cmode_test

import (
	"errors"
	"os"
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
)

// start claims GPU 0, and returns the worker.
func (s *step) start(mode nvidia.Mode) *cmode.Node {
	worker := s.node(0)
	_, err := s.ask(worker, s.grant("0"), mode)
	require.NoError(s.t, err)
	return worker
}

func TestEpilogChangesNoGPUUnderAnotherJob(t *testing.T) {
	for _, args := range []string{"", "drain=yes"} {
		h := newHost(t, args, 0)
		s := h.begin(1, 0)
		s.start(nvidia.Shared)
		h.failOn("SetMode", lost)
		require.Len(t, s.end(), 1)
		h.epilog(1)
		require.NoError(t, h.runPlain(2, 0))

		h.driver.Fault = nil
		failures, drain := h.epilog(3)
		assert.Empty(t, failures)
		assert.False(t, drain)
		// Job 1 has been requeued, and runs on another GPU.
		assert.Empty(t, h.begin(1, 0).end())
		h.epilog(1)
		assert.Equal(t, "S", h.modes(), args)

		require.NoError(t, h.runPlain(4, 0))
		assert.Equal(t, "E", h.modes(), args)
		assert.Empty(t, h.leftovers(), args)
	}
}

func TestUnderDrainNoEpilogGivesARunningScriptItsStricterModeBack(t *testing.T) {
	h := newHost(t, "drain=yes", 0)
	script, inner := h.begin(1, claims.BatchStep), h.begin(1, 0)
	defer script.die()
	script.start(nvidia.Exclusive)
	inner.start(nvidia.Shared)
	inner.die()
	h.epilog(2)
	assert.Equal(t, "S", h.modes())
}

func TestGPUThatRefusesAChangeIsAFaultUntilItAcceptsOne(t *testing.T) {
	notAllowed := func() error { return nvidia.ErrNotAllowed }
	for name, c := range map[string]struct {
		answer  func() error
		isFault bool
	}{"an error": {lost, true}, "not supported": {notAllowed, false}} {
		h := newHost(t, "drain=yes", 0)
		h.failOn("SetMode", c.answer)
		s := h.begin(1, 0)
		require.Error(t, s.claim(nvidia.Shared, 0))
		assert.Empty(t, s.end(), "the GPU has its mode, so the job hears no more of it")
		_, drain := h.epilog(1)
		assert.Equal(t, c.isFault, drain, name)
		require.NoError(t, h.runPlain(2, 0))

		// A claim that needs no change proves nothing.
		same := h.begin(3, 0)
		require.NoError(t, same.claim(nvidia.Exclusive, 0))
		require.Empty(t, same.end())
		assert.Equal(t, c.isFault, h.status().Fault != nil, name)
		assert.Equal(t, c.isFault, h.reset() != nil, name)

		h.driver.Fault = nil
		require.NoError(t, h.reset(4))
		assert.NoError(t, h.status().Fault, name)
		assert.Empty(t, h.leftovers(), name)
	}
}

func TestChangeThatFailsOnlyInsideTheJobDrainsNothing(t *testing.T) {
	h := newHost(t, "drain=yes", 0)
	h.failOn("SetMode", lost)
	s := h.begin(1, 0)
	require.Error(t, s.claim(nvidia.Shared, 0))
	s.end()
	h.driver.Fault = nil
	failures, drain := h.epilog(1)
	assert.Empty(t, failures)
	assert.False(t, drain)
	assert.Empty(t, h.leftovers())
}

func TestReleaseNeedsNoDriverWhileAnotherStepKeepsTheMode(t *testing.T) {
	h := newHost(t, "", 0)
	script, inner := h.begin(1, claims.BatchStep), h.begin(1, 0)
	script.start(nvidia.Shared)
	inner.start(nvidia.Shared)
	calls := h.driver.Calls()
	require.Empty(t, inner.end())
	assert.Equal(t, calls, h.driver.Calls())
	require.Empty(t, script.end())
	assert.Equal(t, "E", h.modes())
	assert.Empty(t, h.leftovers())
}

func TestWithNoDefaultAModeThatWeNeverSetIsNotRestored(t *testing.T) {
	for args, want := range map[string]string{"default=previous": "E", "default=shared": "S"} {
		for _, isKilled := range []bool{false, true} {
			h := newHost(t, args, 0)
			h.driver.Poke(0, nvidia.Shared)
			s := h.begin(1, 0)
			s.start(nvidia.Shared)
			h.driver.Poke(0, nvidia.Exclusive) // as the Lua plugin does when its script ends
			if !isKilled {
				require.Empty(t, s.end())
			}
			s.die()
			h.epilog(1)
			assert.Equal(t, want, h.modes(), args)
			assert.Empty(t, h.leftovers())
		}
	}
}

func TestConfirmedModeFromBeforeAFullRunIsNotBelieved(t *testing.T) {
	h := newHost(t, "default=previous", 0)
	script, inner := h.begin(1, claims.BatchStep), h.begin(1, 0)
	script.start(nvidia.Shared)
	inner.start(nvidia.Exclusive)
	h.guard = func(int) error { return unix.ENOSPC }
	require.Empty(t, inner.end())
	h.guard = nil
	require.Empty(t, script.end())
	assert.Equal(t, "E", h.modes())
}

func TestWorkerStaysOnlyAsTheFirstToHoldItsJobsGPUs(t *testing.T) {
	h := newHost(t, "", 0, 1, 2)
	stays := func(id uint32, mode nvidia.Mode, list string, usable ...int) bool {
		s, worker := h.begin(1, id), h.node(usable...)
		t.Cleanup(s.die)
		results, shouldStay := worker.StartTasks(s.Step, s.grant(list), decide.Ask{Request: config.Request{Mode: mode}}, tasks{s, worker})
		require.NoError(t, results[0].Err)
		return shouldStay
	}
	stays(claims.ExternStep, nvidia.Shared, "0,1", 0, 1)
	assert.True(t, stays(claims.BatchStep, nvidia.Shared, "0", 0), "the extern step has no worker")
	assert.False(t, stays(0, nvidia.Shared, "0", 0), "the script holds its GPU")
	assert.True(t, stays(1, nvidia.Shared, "0,1", 0, 1), "the script holds only one of its GPUs")
	assert.False(t, stays(2, nvidia.Shared, "2"), "it has other jobs' GPUs open")

	h = newHost(t, "", 0, 1)
	stays(claims.BatchStep, nvidia.Shared, "0", 0)
	assert.True(t, stays(0, nvidia.Prohibited, "0", 0), "the script has another mode")
}

func TestClaimThatWasNeverWrittenIsNotRestored(t *testing.T) {
	h := newHost(t, "", 0)
	h.driver.Poke(0, nvidia.Prohibited)
	s, worker := h.begin(1, 0), h.node(0)
	defer s.die()
	h.guard = func(int) error { return unix.ENOSPC }
	_, err := s.ask(worker, s.grant("0"), nvidia.Shared)
	require.ErrorIs(t, err, unix.ENOSPC)
	assert.Empty(t, worker.Release(s.Step))
	assert.Equal(t, "P", h.modes())
}

func TestDaemonsRecordThatCannotBeReadIsKeptAndReported(t *testing.T) {
	for text, cause := range map[string]string{`{"version":1,"dir":"/ru`: "damaged", `{"version":99}`: "newer gpu_cmode"} {
		h := newHost(t, "", 0)
		s := h.begin(1, 0)
		s.start(nvidia.Shared)
		record := h.path("steps/" + s.directory + "/mps0")
		require.NoError(t, os.WriteFile(record, []byte(text), 0o600))
		assert.ErrorContains(t, errors.Join(s.end()...), cause)
		failures, _ := h.epilog(1)
		assert.ErrorContains(t, errors.Join(failures...), record)
		assert.ErrorContains(t, h.node().CheckState(), record)
		assert.FileExists(t, record)
		assert.Equal(t, "E", h.modes())
	}
}

func TestRepairAndClaimShareOneTimeout(t *testing.T) {
	h := newHost(t, "timeout=1", 0)
	dead, shard := h.begin(1, 0), h.begin(2, 0)
	defer shard.die()
	dead.start(nvidia.Shared)
	dead.die()
	h.slurm.Gres = "gpu,shard"
	// The driver would answer after the launch's time, but well within a second timeout.
	wakes := time.Now().Add(1700 * time.Millisecond)
	h.failOn("Mode", func() error { time.Sleep(time.Until(wakes)); return nil })
	_, err := shard.ask(h.node(0), shard.grant("0", "SLURM_SHARDS_ON_NODE"), nvidia.Shared)
	assert.ErrorContains(t, err, "the driver did not answer within 1s")
	time.Sleep(time.Until(wakes) + 200*time.Millisecond) // the repair still uses the test's directory
}

func TestClaimThatTheDriverHeldUpIsNotWrittenOnceSlurmstepdHasDied(t *testing.T) {
	h := newHost(t, "", 0)
	s := h.begin(1, 0)
	h.failOn("Mode", func() error { s.die(); return nil })
	assert.ErrorContains(t, s.claim(nvidia.Shared, 0), "the step has ended")
	assert.Equal(t, "E", h.modes())
}
