package cmode

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/internal/slurmconf"
)

// asks returns the claim of a job's step.
func asks(job, id uint32, request string) claim {
	r, _ := parseRequest(request, nil)
	step := Step{Job: job, ID: id, User: "alice"}
	step.Folder = step.prefix() + "1"
	return claim{Step: step, Mode: r.Mode, MPS: r.MPS}
}

func weak(c claim) claim {
	c.Weak = true
	return c
}

func live(all ...claim) standing { return standing{live: all} }

func (s standing) with(daemon *service) standing {
	s.daemon = daemon
	return s
}

func TestWhoMayClaim(t *testing.T) {
	script, step := asks(1, batchStep, "shared"), asks(1, 0, "shared")
	mpsScript, mpsStep := asks(1, batchStep, "mps"), asks(1, 0, "mps")
	nextMPS, nextShared := asks(1, 1, "mps"), asks(1, 1, "shared")
	scripts, steps := live(mpsScript).with(&service{byScript: true}), live(mpsStep).with(&service{bySteps: true})
	another := live(mpsStep).with(&service{bySteps: true})
	deadScripts := live(mpsScript).with(&service{died: true, byScript: true})
	deadSteps := live(mpsStep).with(&service{died: true, bySteps: true})
	deadBoth := live(mpsScript, mpsStep).with(&service{died: true, byScript: true, bySteps: true})
	const held, served, partly = "holds it in mode", "serves it: ask for mps$", "only some of the task's GPUs"
	for name, c := range map[string]struct {
		ours    claim
		gpus    []standing
		refusal string
	}{
		"a free GPU":                   {step, []standing{{}}, ""},
		"a sibling with the same mode": {nextShared, []standing{live(step)}, ""},
		"a sibling with another":       {asks(1, 1, "prohibited"), []standing{live(step)}, held},
		"a sibling on the second GPU":  {asks(1, 1, "prohibited"), []standing{{}, live(step)}, held},
		"inside its script":            {asks(1, 1, "prohibited"), []standing{live(script)}, ""},
		"inside another job's script":  {asks(2, 1, "prohibited"), []standing{live(script)}, held},
		"around a step with another":   {asks(1, interactiveStep, "prohibited"), []standing{live(step)}, held},
		"a script around one":          {asks(1, batchStep, "exclusive"), []standing{live(step)}, held},
		"mps around exclusive":         {mpsScript, []standing{live(asks(1, 0, "exclusive"))}, held},
		"around a step with the same":  {asks(1, interactiveStep, "shared"), []standing{live(step)}, ""},
		"the job-wide mode around one": {asks(1, externStep, "prohibited"), []standing{live(step)}, ""},
		"over a partition's default":   {asks(1, 1, "prohibited"), []standing{live(weak(step))}, ""},
		"a default under a request":    {weak(asks(1, 1, "prohibited")), []standing{live(step)}, ""},

		"another mode under a daemon":          {step, []standing{scripts}, served},
		"exclusive under a daemon":             {asks(1, 0, "exclusive"), []standing{scripts}, served},
		"on a GPU that its holders do not use": {nextShared, []standing{{daemon: steps.daemon}}, served},
		"before the script's daemon starts":    {step, []standing{live(mpsScript)}, held},
		"a default under a daemon":             {weak(nextShared), []standing{steps}, ""},
		"the job-wide mode, late":              {asks(1, externStep, "exclusive"), []standing{scripts}, ""},
		"a script that starts late":            {script, []standing{steps}, served},
		"the script's daemon":                  {mpsStep, []standing{scripts, scripts}, ""},
		"a sibling's daemon":                   {nextMPS, []standing{steps}, ""},
		"a script joins a step's":              {mpsScript, []standing{steps}, ""},
		"a daemon with only the first":         {nextMPS, []standing{steps, {}}, partly},
		"a daemon with only the second":        {nextMPS, []standing{{}, steps}, partly},
		"two daemons":                          {nextMPS, []standing{steps, another}, partly},
		"shared, which mps would not cure":     {nextShared, []standing{steps, {}}, partly},
		"another job's daemon":                 {asks(2, 0, "mps"), []standing{live(mpsScript)}, "wait for that job"},

		"mps after the script's has died":    {nextMPS, []standing{deadScripts}, ": ask for shared"},
		"shared after the script's has died": {nextShared, []standing{deadScripts}, ""},
		"mps after a sibling's has died":     {nextMPS, []standing{deadSteps}, "have ended$"},
		"shared after a sibling's has died":  {nextShared, []standing{deadSteps}, "have ended$"},
		"mps after that of both has died":    {nextMPS, []standing{deadBoth}, "and then ask for shared"},
		"shared after that of both has died": {nextShared, []standing{deadBoth}, "have ended$"},
	} {
		if _, err := admit(c.ours, c.gpus, false); c.refusal == "" {
			assert.NoError(t, err, name)
		} else {
			assert.Regexp(t, c.refusal, err, name)
		}
	}
}

func TestTasksWhoseGPUsOverlapCanJoinADaemonButNotStartOne(t *testing.T) {
	_, err := admit(asks(1, 0, "mps"), []standing{{}}, true)
	assert.Equal(t, errOverlap, err)
	_, err = admit(asks(1, 0, "mps"), []standing{{daemon: &service{byScript: true}}}, true)
	assert.NoError(t, err)
	_, err = admit(asks(1, 0, "shared"), []standing{{}}, true)
	assert.NoError(t, err)
}

func TestMarkOfASharedGPUCountsWhereTheNodeMayHaveThatKind(t *testing.T) {
	for gres, want := range map[string][2]string{
		"gpu:4":         {"", ""},
		"gpu:4,shard:8": {shardVar, ""},
		"gpu:4,mps:400": {"", mpsVar},
		"":              {shardVar, mpsVar},
	} {
		node := slurmconf.Node{Gres: gres}
		assert.Equal(t, want, [2]string{Grant{shard: true}.sharedBy(node), Grant{mps: true}.sharedBy(node)}, gres)
		assert.Empty(t, Grant{}.sharedBy(node), gres)
	}
}

func TestOldestKnowledgeOfTheModeWins(t *testing.T) {
	job, script, step := asks(1, externStep, "shared"), asks(1, batchStep, "shared"), asks(1, 0, "prohibited")
	known := remembered{record{Restore: Exclusive, Claims: []claim{job, script}}, script}
	for i, c := range []struct {
		onFile *record
		claims []claim
	}{
		{nil, []claim{job, script}},
		{&record{Restore: Shared, Claims: []claim{step}}, []claim{job, script, step}},
		{&record{Restore: Shared, Claims: []claim{job}}, []claim{script, job}},
	} {
		assert.Equal(t, &record{Restore: Exclusive, Claims: c.claims}, known.merge(c.onFile), fmt.Sprint(i))
	}
}
