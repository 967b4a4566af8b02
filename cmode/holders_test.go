package cmode

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/mps"
)

// asks returns the claim of a job's step.
func asks(job, id uint32, request string) claims.Claim {
	r, _ := config.ParseRequest(request, nil)
	step := claims.Step{Job: job, ID: id, User: "alice"}
	return claims.Claim{Step: step, Dir: step.String(), Mode: r.Mode, MPS: r.MPS}
}

func weak(c claims.Claim) claims.Claim {
	c.Inherited = true
	return c
}

func live(all ...claims.Claim) holders { return holders{live: all} }

func (s holders) with(daemon *mps.Held) holders {
	s.daemon = daemon
	return s
}

func TestWhoMayClaim(t *testing.T) {
	script, step := asks(1, claims.BatchStep, "shared"), asks(1, 0, "shared")
	mpsScript, mpsStep := asks(1, claims.BatchStep, "mps"), asks(1, 0, "mps")
	nextMPS, nextShared := asks(1, 1, "mps"), asks(1, 1, "shared")
	scripts, steps := live(mpsScript).with(&mps.Held{ByScript: true}), live(mpsStep).with(&mps.Held{BySteps: true})
	another := live(mpsStep).with(&mps.Held{BySteps: true})
	deadScripts := live(mpsScript).with(&mps.Held{Died: true, ByScript: true})
	deadSteps := live(mpsStep).with(&mps.Held{Died: true, BySteps: true})
	deadBoth := live(mpsScript, mpsStep).with(&mps.Held{Died: true, ByScript: true, BySteps: true})
	const held, served, partly = "holds it in mode", "serves it: ask for mps;", "only some of the task's GPUs"
	for name, c := range map[string]struct {
		ours    claims.Claim
		gpus    []holders
		refusal string
	}{
		"a free GPU":                   {step, []holders{{}}, ""},
		"a sibling with the same mode": {nextShared, []holders{live(step)}, ""},
		"a sibling with another":       {asks(1, 1, "prohibited"), []holders{live(step)}, held},
		"a sibling on the second GPU":  {asks(1, 1, "prohibited"), []holders{{}, live(step)}, held},
		"inside its script":            {asks(1, 1, "prohibited"), []holders{live(script)}, ""},
		"inside another job's script":  {asks(2, 1, "prohibited"), []holders{live(script)}, held},
		"around a step with another":   {asks(1, claims.InteractiveStep, "prohibited"), []holders{live(step)}, held},
		"a script around one":          {asks(1, claims.BatchStep, "exclusive"), []holders{live(step)}, held},
		"mps around exclusive":         {mpsScript, []holders{live(asks(1, 0, "exclusive"))}, held},
		"around a step with the same":  {asks(1, claims.InteractiveStep, "shared"), []holders{live(step)}, ""},
		"the job-wide mode around one": {asks(1, claims.ExternStep, "prohibited"), []holders{live(step)}, ""},
		"over a partition's default":   {asks(1, 1, "prohibited"), []holders{live(weak(step))}, ""},

		"another mode under a daemon":          {step, []holders{scripts}, served},
		"exclusive under a daemon":             {asks(1, 0, "exclusive"), []holders{scripts}, served},
		"on a GPU that its holders do not use": {nextShared, []holders{{daemon: steps.daemon}}, served},
		"before the script's daemon starts":    {step, []holders{live(mpsScript)}, held},
		"the job-wide mode, late":              {asks(1, claims.ExternStep, "exclusive"), []holders{scripts}, ""},
		"a script that starts late":            {script, []holders{steps}, served},
		"the script's daemon":                  {mpsStep, []holders{scripts, scripts}, ""},
		"a sibling's daemon":                   {nextMPS, []holders{steps}, ""},
		"a script joins a step's":              {mpsScript, []holders{steps}, ""},
		"a daemon with only the first":         {nextMPS, []holders{steps, {}}, partly},
		"a daemon with only the second":        {nextMPS, []holders{{}, steps}, partly},
		"two daemons":                          {nextMPS, []holders{steps, another}, partly},
		"shared, which mps would not help":     {nextShared, []holders{steps, {}}, partly},
		"another job's daemon":                 {asks(2, 0, "mps"), []holders{live(mpsScript)}, "wait for that job"},

		"mps after the script's has died":    {nextMPS, []holders{deadScripts}, ": ask for shared"},
		"shared after the script's has died": {nextShared, []holders{deadScripts}, ""},
		"mps after a sibling's has died":     {nextMPS, []holders{deadSteps}, "have ended$"},
		"shared after a sibling's has died":  {nextShared, []holders{deadSteps}, "have ended$"},
		"mps after that of both has died":    {nextMPS, []holders{deadBoth}, "and then ask for shared"},
		"shared after that of both has died": {nextShared, []holders{deadBoth}, "have ended$"},
	} {
		if _, err := admit(c.ours, c.gpus, false); c.refusal == "" {
			assert.NoError(t, err, name)
		} else {
			assert.Regexp(t, c.refusal, err, name)
		}
	}
}

func TestTasksWhoseGPUsOverlapCanJoinADaemonButNotStartOne(t *testing.T) {
	_, err := admit(asks(1, 0, "mps"), []holders{{}}, true)
	assert.Equal(t, mps.ErrOverlap, err)
	_, err = admit(asks(1, 0, "mps"), []holders{{daemon: &mps.Held{ByScript: true}}}, true)
	assert.NoError(t, err)
	_, err = admit(asks(1, 0, "shared"), []holders{{}}, true)
	assert.NoError(t, err)
}
