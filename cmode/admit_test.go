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

func live(all ...claim) claims { return claims{live: all} }

func TestWhoMayClaim(t *testing.T) {
	script, step := asks(1, batchStep, "shared"), asks(1, 0, "shared")
	daemon, stepsDaemon := asks(1, batchStep, "mps"), asks(1, 0, "mps")
	const held, served = "holds it in mode", "the MPS daemon of job 1"
	for name, c := range map[string]struct {
		ours    claim
		gpus    []claims
		refusal string
		guestOf string
	}{
		"a free GPU":                       {step, []claims{{}}, "", ""},
		"a sibling with the same mode":     {asks(1, 1, "shared"), []claims{live(step)}, "", ""},
		"a sibling with another":           {asks(1, 1, "prohibited"), []claims{live(step)}, held, ""},
		"a sibling on the second GPU":      {asks(1, 1, "prohibited"), []claims{{}, live(step)}, held, ""},
		"a sibling that has ended":         {asks(1, 1, "prohibited"), []claims{{dead: []claim{step}}}, "", ""},
		"inside its script":                {asks(1, 1, "prohibited"), []claims{live(script)}, "", ""},
		"inside another job's script":      {asks(2, 1, "prohibited"), []claims{live(script)}, held, ""},
		"over a partition's default":       {asks(1, 1, "prohibited"), []claims{live(weak(step))}, "", ""},
		"a default under a request":        {weak(asks(1, 1, "prohibited")), []claims{live(step)}, "", ""},
		"another mode under a daemon":      {step, []claims{live(daemon)}, served, ""},
		"exclusive under a daemon":         {asks(1, 0, "exclusive"), []claims{live(daemon)}, served, ""},
		"the job-wide mode, late":          {asks(1, externStep, "exclusive"), []claims{live(daemon)}, "", ""},
		"the script's daemon":              {stepsDaemon, []claims{live(daemon), live(daemon)}, "", daemon.Folder},
		"a daemon with only one of them":   {stepsDaemon, []claims{live(daemon), {}}, served, ""},
		"another job's daemon":             {asks(2, 0, "mps"), []claims{live(daemon)}, served, ""},
		"a sibling's daemon":               {asks(1, 1, "mps"), []claims{live(stepsDaemon)}, served, ""},
		"the daemon of a script that died": {stepsDaemon, []claims{{dead: []claim{daemon}}}, "", ""},
	} {
		verdict := admit(c.ours, c.gpus, false)
		assert.Equal(t, c.guestOf, verdict.guestOf, name)
		if c.refusal == "" {
			assert.NoError(t, verdict.err, name)
		} else {
			assert.ErrorContains(t, verdict.err, c.refusal, name)
		}
	}
	assert.ErrorContains(t, admit(stepsDaemon, []claims{{}}, true).err, "overlap but differ")
	assert.NoError(t, admit(stepsDaemon, []claims{live(daemon)}, true).err)
	assert.NoError(t, admit(step, []claims{{}}, true).err)
}

func TestAdmissionStopsOnlyTheDaemonsOfEndedSteps(t *testing.T) {
	script, ended := asks(1, batchStep, "mps"), asks(2, 0, "mps")
	verdict := admit(asks(1, 0, "mps"), []claims{{live: []claim{script}, dead: []claim{ended}}}, false)
	assert.Equal(t, []string{ended.Folder}, verdict.stop)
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
