package cmode_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
)

// beginLocked is how a step began in the first release, whose slurmstepd made the lock.
func (h *host) beginLocked(job, id uint32) *step {
	s := cmode.Step{Job: job, ID: id, User: "alice"}
	var err error
	s.Folder, err = h.node().Begin(s)
	require.NoError(h.t, err)
	return h.adopt(s)
}

func TestClaimWorksOnlyWhileTheStepHoldsItsLock(t *testing.T) {
	h := newHost(t, "", 0)
	s := h.beginLocked(1, 0)
	outcome, err := h.node().Claim(s.Step, s.grant("0"), cmode.Shared)
	require.NoError(t, err)
	assert.True(t, outcome.InForce)
	assert.Equal(t, "S", h.modes())
	assert.Empty(t, s.end())
	_, err = h.node().Claim(s.Step, s.grant("0"), cmode.Shared)
	assert.ErrorContains(t, err, "the step holds no lock")
	assert.Equal(t, "E", h.modes())
}

func TestStartPutsEachResultIntoItsTask(t *testing.T) {
	h := newHost(t, "", 0, 1)
	h.failOn("SetMode", lost)
	s, worker := h.begin(1, 0), h.node()
	defer s.die()
	task := func(device int) *cmode.Task {
		return &cmode.Task{Access: func(paths []string) ([]error, error) { return h.node(device).Probe(paths), nil }}
	}
	launch := cmode.Launch{
		Step: s.Step, Grant: s.grant("0,1"), Request: cmode.Request{Mode: cmode.Shared}, Tasks: []*cmode.Task{task(0), task(1)},
		Keep: func(lock *os.File) error { return tasks{s, worker}.PassLock(lock) },
	}
	worker.Start(launch)
	assert.ErrorIs(t, launch.Tasks[0].Err, errDriver)
	assert.Equal(t, []string{"/dev/nvidia1"}, launch.Tasks[1].Paths)
	assert.Equal(t, "ES", h.modes())
}
