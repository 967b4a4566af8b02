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
	"gpu_cmode/internal/nvidia"
)

// start claims GPU 0, and returns the worker that remembers it.
func (s *step) start(mode nvidia.Mode) *cmode.Node {
	worker := s.node(0)
	_, err := s.ask(worker, s.grant("0"), mode)
	require.NoError(s.t, err)
	return worker
}

func TestRestoreFromMemoryThatFailsIsTriedAgain(t *testing.T) {
	h := newHost(t, "", 0)
	s := h.begin(1, 0)
	worker := s.start(nvidia.Prohibited)
	require.NoError(t, os.RemoveAll(h.path("")))
	h.failOn("SetMode", lost)
	require.Len(t, worker.Release(s.Step), 1)
	s.die()
	assert.DirExists(t, h.path("steps/"+s.folder), "without it, no later hook starts a worker")

	h.driver.Fault = nil
	h.epilog(2)
	assert.Equal(t, "E", h.modes())
	assert.Empty(t, h.leftovers())
}

func TestClaimThatWasNeverWrittenIsNotRestored(t *testing.T) {
	h := newHost(t, "", 0)
	h.driver.Poke(0, nvidia.Prohibited)
	s, worker := h.begin(1, 0), h.node(0)
	defer s.die()
	h.guard = func(string) error { return unix.ENOSPC }
	_, err := s.ask(worker, s.grant("0"), nvidia.Shared)
	require.ErrorIs(t, err, unix.ENOSPC)
	assert.Empty(t, worker.Release(s.Step))
	assert.Equal(t, "P", h.modes())
}

func TestRecordMadeAnewDoesNotKeepTheJobsModeForGood(t *testing.T) {
	for _, scriptEndsFirst := range []bool{false, true} {
		h := newHost(t, "default=previous", 0)
		script, inner := h.begin(1, cmode.BatchStep), h.begin(1, 0)
		scripts := script.start(nvidia.Shared)
		require.NoError(t, os.Remove(h.path("gpu0")))
		inners := inner.start(nvidia.Prohibited)
		if scriptEndsFirst {
			require.Empty(t, scripts.Release(script.Step))
			script.die()
			assert.Equal(t, "P", h.modes())
		}
		require.Empty(t, inners.Release(inner.Step))
		inner.die()
		if !scriptEndsFirst {
			require.Empty(t, scripts.Release(script.Step))
			script.die()
		}
		assert.Equal(t, "E", h.modes())
	}
}

func TestRestoreFromMemoryKnowsTheEnclosingStepsMode(t *testing.T) {
	h := newHost(t, "", 0)
	script, inner := h.begin(1, cmode.BatchStep), h.begin(1, 0)
	defer script.die()
	defer inner.die()
	script.start(nvidia.Shared)
	worker := inner.start(nvidia.Prohibited)
	require.NoError(t, os.RemoveAll(h.path("")))
	require.Empty(t, worker.Release(inner.Step))
	assert.Equal(t, "S", h.modes())
}

func TestDaemonsRecordThatCannotBeReadIsKeptAndReported(t *testing.T) {
	for text, cause := range map[string]string{`{"version":1,"dir":"/ru`: "damaged", `{"version":99}`: "newer gpu_cmode"} {
		h := newHost(t, "", 0)
		s := h.begin(1, 0)
		s.start(nvidia.Shared)
		record := h.path("steps/" + s.folder + "/mps0")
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
	// The driver would answer after the launch's time, but well within a second timeout.
	wakes := time.Now().Add(1700 * time.Millisecond)
	h.failOn("Mode", func() error { time.Sleep(time.Until(wakes)); return nil })
	_, err := shard.ask(h.node(0), shard.grant("0", "SLURM_SHARDS_ON_NODE"), nvidia.Shared)
	assert.ErrorContains(t, err, "the driver did not answer within 1s")
	time.Sleep(time.Until(wakes) + 200*time.Millisecond) // the repair still uses the test's directory
}

func TestClaimThatTheDriverHeldUpIsNotWrittenAfterTheRelease(t *testing.T) {
	h := newHost(t, "", 0)
	s, worker := h.begin(1, 0), h.node(0)
	defer s.die()
	h.failOn("Mode", func() error { return errors.Join(worker.Release(s.Step)...) })
	_, err := s.ask(worker, s.grant("0"), nvidia.Shared)
	assert.ErrorContains(t, err, "the step has ended")
	assert.Equal(t, "E", h.modes())
}
