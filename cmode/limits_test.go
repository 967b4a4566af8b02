package cmode

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/internal/slurmconf"
)

func TestOnlyAStepWithTasksGetsTheWholeTimeout(t *testing.T) {
	limits := limitsFor(time.Hour, slurmconf.Node{StepLimit: time.Minute})
	for id, want := range map[uint32]time.Duration{0: time.Hour, batchStep: time.Hour, externStep: 24 * time.Second} {
		assert.Equal(t, want, limits.ofLaunch(Step{ID: id}).work)
	}
	assert.Equal(t, time.Hour+3*time.Second, limits.ofLaunch(Step{}).deadline())
}
