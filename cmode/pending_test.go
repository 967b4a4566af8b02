package cmode_test

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

// switched returns a host with two shared GPUs, on which reset has run under jobs 1 and 2.
func switched(t *testing.T, before func(*host)) *host {
	h := newHost(t, "default=shared", 0, 1)
	h.driver.Poke(0, nvidia.Shared)
	h.driver.Poke(1, nvidia.Shared)
	before(h)
	h.settings.Default = "exclusive"
	require.NoError(t, h.reset(1, 2))
	return h
}

func TestRunningJobKeepsItsModeThroughAResetAndTheNextJobGetsTheDefault(t *testing.T) {
	h := switched(t, func(*host) {})
	assert.True(t, h.status().Pending)
	calls := h.driver.Calls()
	require.NoError(t, h.begin(1, 0).claim("", 0))
	assert.Equal(t, calls, h.driver.Calls())
	asks := h.begin(1, 1)
	require.NoError(t, asks.claim(nvidia.Prohibited, 0))
	require.Empty(t, asks.end())
	h.epilog(2)
	h.epilog(9)
	assert.Equal(t, "SS", h.modes())

	require.NoError(t, h.begin(3, 0).claim("", 1))
	assert.Equal(t, "SE", h.modes())
	h.epilog(1)
	assert.Equal(t, "EE", h.modes())
	assert.Empty(t, h.leftovers())
}

func TestStepThatHoldsAGPUAtAResetReturnsItToItsJobsMode(t *testing.T) {
	var s *step
	h := switched(t, func(h *host) {
		s = h.begin(1, 0)
		require.NoError(t, s.claim(nvidia.Prohibited, 0))
		h.driver.Poke(0, nvidia.Shared)
	})
	assert.Equal(t, "PS", h.modes(), "a claim gets its mode at once")
	require.Empty(t, s.end())
	assert.Equal(t, "SS", h.modes())

	next := h.begin(3, 0)
	require.NoError(t, next.claim(nvidia.Prohibited, 0))
	require.Empty(t, next.end())
	assert.Equal(t, "ES", h.modes())
}

func TestLaterResetReplacesAPendingOne(t *testing.T) {
	for site, want := range map[config.Default]string{"shared": "SS", "previous": "SS", "prohibited": "PP"} {
		h := switched(t, func(*host) {})
		h.settings.Default = site
		require.NoError(t, h.reset())
		assert.Equal(t, want, h.modes(), site)
		assert.Empty(t, h.leftovers(), site)
	}
}

func TestResetChangesAtOnceOnlyWhatNoRunningJobCouldMiss(t *testing.T) {
	for _, c := range []struct {
		site      string
		left      nvidia.Mode // by a step whose restore has failed, on a GPU that was shared or exclusive
		was, want nvidia.Mode
		due       bool
	}{
		{"shared", "", nvidia.Prohibited, nvidia.Shared, false},
		{"exclusive", "", nvidia.Prohibited, nvidia.Exclusive, false},
		{"prohibited", "", nvidia.Exclusive, nvidia.Exclusive, true},
		{"exclusive", nvidia.Prohibited, nvidia.Shared, nvidia.Shared, true},
		{"exclusive", nvidia.Shared, nvidia.Exclusive, nvidia.Shared, true},
		{"previous", nvidia.Prohibited, nvidia.Exclusive, nvidia.Exclusive, false},
		{"previous", nvidia.Shared, nvidia.Exclusive, nvidia.Shared, true},
	} {
		h := newHost(t, "default=previous", 0)
		h.driver.Poke(0, c.was)
		s := h.begin(1, 0)
		require.NoError(t, s.claim(c.left, 0))
		s.die()
		h.settings.Default = config.Default(c.site)
		require.NoError(t, h.reset(2))
		assert.Equal(t, c.want, h.driver.Peek(0), c)
		h.epilog(2)
		assert.Equal(t, c.due, h.driver.Peek(0).StricterThan(c.want), c)
	}
}

func TestPendingResetFollowsTheSettingsOfItsOwnMoment(t *testing.T) {
	for site, want := range map[config.Default]string{"previous": "SS", "shared": "SS", "prohibited": "PP"} {
		h := switched(t, func(*host) {})
		h.settings.Default = site
		require.NoError(t, h.begin(3, 0).claim("", 0))
		h.epilog(1)
		h.epilog(2)
		assert.Equal(t, want, h.modes(), site)
		assert.Empty(t, h.leftovers(), site)
	}
}

func TestFailedRestoreWaitsWithAResetAndKeepsItsMode(t *testing.T) {
	for _, next := range []nvidia.Mode{"", nvidia.Prohibited} {
		h := newHost(t, "default=previous", 0)
		failed := h.begin(1, 0)
		require.NoError(t, failed.claim(nvidia.Shared, 0))
		failed.die()
		for range 2 {
			require.NoError(t, h.reset(2))
		}
		require.NoError(t, h.begin(2, 0).claim("", 0))
		h.epilog(9)
		assert.Equal(t, "S", h.modes())
		assert.True(t, h.status().Pending)

		s := h.begin(3, 0)
		require.NoError(t, s.claim(next, 0))
		require.Empty(t, s.end())
		assert.Equal(t, "E", h.modes())
		assert.Equal(t, []string{h.path("keep2")}, h.leftovers())
	}
}

func TestClaimThatFailedDoesNotEndTheWaitOfARepair(t *testing.T) {
	h := newHost(t, "default=exclusive", 0)
	first := h.begin(1, 0)
	require.NoError(t, first.claim(nvidia.Shared, 0))
	h.failOn("SetMode", lost)
	require.NotEmpty(t, first.end())
	second := h.begin(2, 0)
	require.Error(t, second.claim(nvidia.Prohibited, 0))
	second.die()
	h.driver.Fault = nil

	require.NoError(t, h.reset(3))
	require.NoError(t, h.begin(3, 0).claim("", 0))
	assert.Equal(t, "S", h.modes())
	h.epilog(3)
	assert.Equal(t, "E", h.modes())
	assert.Empty(t, h.leftovers())
}

func TestJobThatWasRunningAtAResetHasItsOwnFailedRestoreRepaired(t *testing.T) {
	h := newHost(t, "default=prohibited", 0)
	require.NoError(t, h.reset(1, 2))
	s := h.begin(1, 0)
	require.NoError(t, s.claim(nvidia.Shared, 0))
	s.die()
	h.epilog(1)
	assert.Equal(t, "E", h.modes())
}

func TestWhereJobsShareGPUsOnlyAResetOfTheIdleNodeMakesThemStricter(t *testing.T) {
	for _, node := range []slurmconf.Node{{Gres: "gpu:no_consume:2"}, {Gres: "gpu:2,mps:200"}, {Gres: "gpu:2", Linear: true}} {
		h := switched(t, func(h *host) { h.slurm = node })
		assert.Contains(t, h.log[0], "run gpu-cmode reset when the node is idle")
		require.NoError(t, h.runPlain(3, 0))
		h.epilog(1)
		h.epilog(2)
		require.NoError(t, h.runPlain(4, 0))
		assert.Equal(t, "SS", h.modes(), node)
		require.NoError(t, h.reset())
		assert.Equal(t, "EE", h.modes(), node)
		assert.Empty(t, h.leftovers())
	}
}

func TestJobThatSharesAGPURepairsItOnlyToALessStrictMode(t *testing.T) {
	for left, want := range map[nvidia.Mode]string{nvidia.Shared: "S", nvidia.Prohibited: "E"} {
		h := newHost(t, "default=previous", 0)
		h.slurm.Gres = "gpu,shard"
		h.slurm.GresConf.HasTopology = true
		whole := h.begin(1, 0)
		require.NoError(t, whole.claim(left, 0))
		whole.die()
		require.NoError(t, h.runPlain(2, 0))
		assert.Equal(t, want, h.modes())
		require.NoError(t, h.reset())
		assert.Equal(t, "E", h.modes())
	}
}

func TestJobWhoseEpilogNeverRanBlocksNoPendingReset(t *testing.T) {
	h := switched(t, func(*host) {})
	h.epilog(1)
	require.NoError(t, h.runPlain(3, 0))
	assert.Equal(t, "ES", h.modes())
	require.NoError(t, h.reset())
	assert.Equal(t, "EE", h.modes())
	assert.Empty(t, h.leftovers())
}

func TestNewJobThatCouldNotMakeThePendingResetKeepsItsMode(t *testing.T) {
	silent := cmode.Grant{OfJob: func(time.Duration) (string, error) { return "", assert.AnError }}
	for name, start := range map[string]func(*host) error{
		"the driver refuses":       func(h *host) error { h.failOn("SetMode", lost); return h.runPlain(3, 0) },
		"the controller is silent": func(h *host) error { return h.begin(3, 0).launch(h.node(), silent, config.Request{})[0].Err },
	} {
		h := switched(t, func(*host) {})
		require.NoError(t, start(h), name)
		h.driver.Fault = nil
		h.epilog(1)
		h.epilog(2)
		require.NoError(t, h.runPlain(3, 0), name)
		assert.Equal(t, "SS", h.modes(), name)
		h.epilog(3)
		assert.Equal(t, "EE", h.modes(), name)
		assert.Empty(t, h.leftovers(), name)
	}
}

// The files in testdata/format1-postponed are those of version 0.2.0. They never change.
func TestPendingResetOfTheLastVersionIsStillMade(t *testing.T) {
	for site, want := range map[string]string{"exclusive": "E", "previous": "S"} {
		h := newHost(t, "default="+site, 0)
		h.driver.Poke(0, nvidia.Shared)
		old := h.begin(1, 0)
		require.NoError(t, os.CopyFS(h.path(""), os.DirFS("testdata/format1-postponed")))
		noted, err := h.node().Store.ReadNote(1)
		require.NoError(t, err)
		assert.Equal(t, "0", *noted.GPUs)
		require.NoError(t, old.claim("", 0))
		assert.Equal(t, "S", h.modes())
		h.epilog(1)
		assert.Equal(t, want, h.modes(), site)
		assert.Empty(t, h.leftovers(), site)
	}
}

func TestDueChangeThatFailsHarmsNoJobAndDrainsNothing(t *testing.T) {
	h := switched(t, func(*host) {})
	h.settings.Drain = true
	h.failOn("SetMode", lost)
	assert.NoError(t, h.begin(3, 0).claim("", 0))
	h.epilog(1)
	h.epilog(2)
	failures, drain := h.epilog(3)
	assert.Len(t, failures, 1)
	assert.False(t, drain)
	h.driver.Fault = nil
	calls := h.driver.Calls()
	h.epilog(9)
	assert.Equal(t, calls, h.driver.Calls(), "only the last of those jobs tries")
	assert.NoError(t, h.begin(4, 0).claim("", 0))
	assert.Equal(t, "EE", h.modes())
}

func TestOnlyAGPUThatIsLeftTooStrictRefusesTheNextStep(t *testing.T) {
	for name, c := range map[string]struct {
		site    string
		left    nvidia.Mode
		failing string
		fault   func() error
		refused bool
	}{
		"prohibited":                       {"exclusive", nvidia.Prohibited, "SetMode", lost, true},
		"exclusive, not shared":            {"shared", nvidia.Exclusive, "SetMode", lost, true},
		"the change hangs":                 {"exclusive", nvidia.Prohibited, "SetMode", hang, true},
		"the driver will not say":          {"exclusive", nvidia.Prohibited, "Mode", lost, true},
		"not strict enough":                {"exclusive", nvidia.Shared, "SetMode", lost, false},
		"not strict enough, and no answer": {"exclusive", nvidia.Shared, "Mode", lost, false},
	} {
		h := newHost(t, "timeout=1 default="+c.site, 0, 1)
		dead, next := h.begin(1, 0), h.begin(2, 0)
		require.NoError(t, dead.claim(c.left, 0))
		dead.die()
		h.failOn(c.failing, c.fault)
		next.cgroups = [][]int{{0}, {1}}
		results := next.launch(h.node(), next.grant("0,1"), config.Request{})
		assert.Equal(t, c.refused, results[0].Err != nil, name)
		assert.NoError(t, results[1].Err, name)
	}

	// The claim has never taken effect.
	h := newHost(t, "default=shared", 0)
	h.driver.Poke(0, nvidia.Shared)
	h.failOn("SetMode", lost)
	dead := h.begin(1, 0)
	require.Error(t, dead.claim(nvidia.Prohibited, 0))
	dead.die()
	assert.NoError(t, h.begin(2, 0).claim("", 0))
}
