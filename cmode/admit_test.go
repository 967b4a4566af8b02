package cmode

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
)

// asks returns the claim of a job's step.
func asks(job, id uint32, request string) claim {
	r, _ := config.ParseRequest(request, nil)
	step := Step{Job: job, ID: id, User: "alice"}
	return claim{Step: step, Folder: step.prefix() + "1", Mode: r.Mode, MPS: r.MPS}
}

func weak(c claim) claim {
	c.Weak = true
	return c
}

func live(all ...claim) gpuState { return gpuState{live: all} }

func (s gpuState) with(daemon *mps.Held) gpuState {
	s.daemon = daemon
	return s
}

func TestWhoMayClaim(t *testing.T) {
	script, step := asks(1, batchStep, "shared"), asks(1, 0, "shared")
	mpsScript, mpsStep := asks(1, batchStep, "mps"), asks(1, 0, "mps")
	nextMPS, nextShared := asks(1, 1, "mps"), asks(1, 1, "shared")
	scripts, steps := live(mpsScript).with(&mps.Held{ByScript: true}), live(mpsStep).with(&mps.Held{BySteps: true})
	another := live(mpsStep).with(&mps.Held{BySteps: true})
	deadScripts := live(mpsScript).with(&mps.Held{Died: true, ByScript: true})
	deadSteps := live(mpsStep).with(&mps.Held{Died: true, BySteps: true})
	deadBoth := live(mpsScript, mpsStep).with(&mps.Held{Died: true, ByScript: true, BySteps: true})
	const held, served, partly = "holds it in mode", "serves it: ask for mps;", "only some of the task's GPUs"
	for name, c := range map[string]struct {
		ours    claim
		gpus    []gpuState
		refusal string
	}{
		"a free GPU":                   {step, []gpuState{{}}, ""},
		"a sibling with the same mode": {nextShared, []gpuState{live(step)}, ""},
		"a sibling with another":       {asks(1, 1, "prohibited"), []gpuState{live(step)}, held},
		"a sibling on the second GPU":  {asks(1, 1, "prohibited"), []gpuState{{}, live(step)}, held},
		"inside its script":            {asks(1, 1, "prohibited"), []gpuState{live(script)}, ""},
		"inside another job's script":  {asks(2, 1, "prohibited"), []gpuState{live(script)}, held},
		"around a step with another":   {asks(1, interactiveStep, "prohibited"), []gpuState{live(step)}, held},
		"a script around one":          {asks(1, batchStep, "exclusive"), []gpuState{live(step)}, held},
		"mps around exclusive":         {mpsScript, []gpuState{live(asks(1, 0, "exclusive"))}, held},
		"around a step with the same":  {asks(1, interactiveStep, "shared"), []gpuState{live(step)}, ""},
		"the job-wide mode around one": {asks(1, externStep, "prohibited"), []gpuState{live(step)}, ""},
		"over a partition's default":   {asks(1, 1, "prohibited"), []gpuState{live(weak(step))}, ""},

		"another mode under a daemon":          {step, []gpuState{scripts}, served},
		"exclusive under a daemon":             {asks(1, 0, "exclusive"), []gpuState{scripts}, served},
		"on a GPU that its holders do not use": {nextShared, []gpuState{{daemon: steps.daemon}}, served},
		"before the script's daemon starts":    {step, []gpuState{live(mpsScript)}, held},
		"the job-wide mode, late":              {asks(1, externStep, "exclusive"), []gpuState{scripts}, ""},
		"a script that starts late":            {script, []gpuState{steps}, served},
		"the script's daemon":                  {mpsStep, []gpuState{scripts, scripts}, ""},
		"a sibling's daemon":                   {nextMPS, []gpuState{steps}, ""},
		"a script joins a step's":              {mpsScript, []gpuState{steps}, ""},
		"a daemon with only the first":         {nextMPS, []gpuState{steps, {}}, partly},
		"a daemon with only the second":        {nextMPS, []gpuState{{}, steps}, partly},
		"two daemons":                          {nextMPS, []gpuState{steps, another}, partly},
		"shared, which mps would not cure":     {nextShared, []gpuState{steps, {}}, partly},
		"another job's daemon":                 {asks(2, 0, "mps"), []gpuState{live(mpsScript)}, "wait for that job"},

		"mps after the script's has died":    {nextMPS, []gpuState{deadScripts}, ": ask for shared"},
		"shared after the script's has died": {nextShared, []gpuState{deadScripts}, ""},
		"mps after a sibling's has died":     {nextMPS, []gpuState{deadSteps}, "have ended$"},
		"shared after a sibling's has died":  {nextShared, []gpuState{deadSteps}, "have ended$"},
		"mps after that of both has died":    {nextMPS, []gpuState{deadBoth}, "and then ask for shared"},
		"shared after that of both has died": {nextShared, []gpuState{deadBoth}, "have ended$"},
	} {
		if _, err := admit(c.ours, c.gpus, false); c.refusal == "" {
			assert.NoError(t, err, name)
		} else {
			assert.Regexp(t, c.refusal, err, name)
		}
	}
}

func TestTasksWhoseGPUsOverlapCanJoinADaemonButNotStartOne(t *testing.T) {
	_, err := admit(asks(1, 0, "mps"), []gpuState{{}}, true)
	assert.Equal(t, mps.ErrOverlap, err)
	_, err = admit(asks(1, 0, "mps"), []gpuState{{daemon: &mps.Held{ByScript: true}}}, true)
	assert.NoError(t, err)
	_, err = admit(asks(1, 0, "shared"), []gpuState{{}}, true)
	assert.NoError(t, err)
}

func TestOldestKnowledgeOfTheModeWins(t *testing.T) {
	job, script, step := asks(1, externStep, "shared"), asks(1, batchStep, "shared"), asks(1, 0, "prohibited")
	known := remembered{record{Restore: nvidia.Exclusive, Claims: []claim{job, script}}, script}
	for i, c := range []struct {
		onFile *record
		claims []claim
	}{
		{nil, []claim{job, script}},
		{&record{Restore: nvidia.Shared, Claims: []claim{step}}, []claim{job, script, step}},
		{&record{Restore: nvidia.Shared, Claims: []claim{job}}, []claim{script, job}},
	} {
		assert.Equal(t, &record{Restore: nvidia.Exclusive, Claims: c.claims}, known.merge(c.onFile), fmt.Sprint(i))
	}
}
