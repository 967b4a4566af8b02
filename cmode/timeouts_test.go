package cmode

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/slurmconf"
)

func TestOnlyAStepWithTasksGetsTheWholeTimeout(t *testing.T) {
	limits := timeoutsFor(time.Hour, slurmconf.Node{StepLimit: time.Minute})
	for id, want := range map[uint32]time.Duration{0: time.Hour, claims.BatchStep: time.Hour, claims.ExternStep: 24 * time.Second} {
		assert.Equal(t, want, limits.ofLaunch(claims.Step{ID: id}).work)
	}
	assert.Equal(t, time.Hour+3*time.Second, limits.ofLaunch(claims.Step{}).deadline())
}

func TestControllerGetsTwoOfSqueuesWaitsUnlessSlurmstepdItselfWaits(t *testing.T) {
	usual := timeoutsFor(30*time.Second, slurmconf.Node{StepLimit: time.Minute, MessageTimeout: 10 * time.Second})
	assert.Equal(t, 25*time.Second, usual.ofController(claims.Step{}, true))
	assert.Equal(t, 12*time.Second, usual.ofController(claims.Step{ID: claims.ExternStep}, true))

	patient := timeoutsFor(time.Hour, slurmconf.Node{StepLimit: time.Hour, MessageTimeout: time.Minute})
	assert.Equal(t, 125*time.Second, patient.ofController(claims.Step{}, true))
	assert.Equal(t, EarlyControllerTimeout, patient.ofController(claims.Step{ID: claims.ExternStep}, true))
}
