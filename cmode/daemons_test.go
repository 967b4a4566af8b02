package cmode_test

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

// startMPS runs a step with mps whose daemon has a record, but no process.
func (s *step) startMPS() (*cmode.Node, error) {
	s.serve = func(d mps.Daemon) (mps.Daemon, error) {
		d.UID, d.PID = 1004, 1<<30
		return d, d.Save()
	}
	worker := s.node(0)
	return worker, s.launch(worker, s.grant("0"), config.Request{Mode: nvidia.Exclusive, MPS: true})[0].Err
}

func (h *host) status() cmode.Status {
	gpus, err := h.statuses()
	require.NoError(h.t, err)
	return gpus[0]
}

func TestDeathOfADaemonIsTheUsersNewsAndNoFaultOfTheNode(t *testing.T) {
	h := newHost(t, "drain=yes", 0)
	s := h.begin(1, 0)
	worker, err := s.startMPS()
	require.NoError(t, err)
	assert.True(t, h.status().MPS.Died)
	assert.ErrorContains(t, errors.Join(worker.Release(s.Step)...), "the MPS daemon of job 1 on /dev/nvidia0 has died")
	s.die()

	s = h.begin(2, 0)
	_, err = s.startMPS()
	require.NoError(t, err)
	s.die()
	failures, drain := h.epilog(2)
	assert.Empty(t, failures)
	assert.False(t, drain)
	assert.Empty(t, h.leftovers())
}

func TestOnlyAnEndedStepLosesItsHoldOnADaemon(t *testing.T) {
	h := newHost(t, "", 0)
	script, inner := h.begin(1, claims.BatchStep), h.begin(1, 0)
	_, err := script.startMPS()
	require.NoError(t, err)
	require.NoError(t, inner.claim(nvidia.Shared, 0))
	inner.die()
	h.epilog(7)
	assert.NotNil(t, h.status().MPS.Held)

	script.die()
	next := h.begin(2, 0)
	require.NoError(t, next.claim(nvidia.Shared, 0))
	assert.NoFileExists(t, h.path("steps/"+script.directory+"/mps0"))
	next.end()
	assert.Empty(t, h.leftovers())
}

func TestTaskRunsOnlyIfItsHelperHasFoundADaemon(t *testing.T) {
	h := newHost(t, "default=shared", 0)
	s := h.begin(1, 0)
	s.serve = func(d mps.Daemon) (mps.Daemon, error) { return d, assert.AnError }
	result := s.launch(h.node(0), s.grant("0"), config.Request{Mode: nvidia.Exclusive, MPS: true})[0]
	assert.ErrorIs(t, result.Err, assert.AnError)
	assert.Empty(t, s.end())
	assert.Equal(t, "S", h.modes())
}

func TestInsideAScriptWithMPSAStepGetsOneDaemonWithTheJobsName(t *testing.T) {
	for outer, want := range map[string][]string{"mps": {"[0 1] true"}, "shared": {"[0] false", "[1] false"}} {
		h := newHost(t, "", 0, 1)
		s := h.begin(1, 0)
		s.cgroups = [][]int{{0}, {1}}
		asked := make(chan string, 2)
		s.serve = func(d mps.Daemon) (mps.Daemon, error) {
			asked <- fmt.Sprint(d.Devices(), d.Named)
			return d, nil
		}
		results := s.launchWith(h.node(), s.grant("0,1"), decide.Ask{Request: config.Request{Mode: nvidia.Exclusive, MPS: true}, WantsOneDaemon: outer == "mps"})
		s.die()
		require.Len(t, asked, len(want))
		for range want {
			assert.Contains(t, want, <-asked)
		}
		assert.Equal(t, outer == "mps", results[1].Client.Visible == "GPU-1", "each task still has only its own GPU")
	}
}

func TestSweepKeepsTheRecordOfADaemonThatWasNotStopped(t *testing.T) {
	h := newHost(t, "", 0, 1)
	s, other := h.begin(1, 0), h.begin(2, 0)
	_, err := s.startMPS()
	require.NoError(t, err)
	s.die()
	require.NoError(t, os.Remove(h.path("gpu0"))) // as after a restore that has worked
	require.NoError(t, other.claim(nvidia.Shared, 1))
	require.Empty(t, other.end())
	assert.FileExists(t, h.path("steps/"+s.directory+"/mps0"))
}

func TestTaskWithMPSNeverRunsWithoutADaemon(t *testing.T) {
	for name, c := range map[string]struct {
		usable []int
		harm   func(*host)
	}{
		"a MIG instance":            {[]int{0}, func(h *host) { h.driver.GPUs[0].MIG = true }},
		"MIG, and no device cgroup": {nil, func(h *host) { h.driver.GPUs[1].MIG = true }},
		"beside gres/mps":           {[]int{0}, func(h *host) { h.slurm = slurmconf.Node{Listed: true, Gres: "gpu:2,mps:200"} }},
		"another vendor's GPU":      {[]int{-1}, func(h *host) { require.NoError(t, os.WriteFile(h.root+"/dev/kfd", nil, 0o666)) }},
		"the driver refuses it":     {[]int{0}, func(h *host) { h.failOn("Mode", lost) }},
		"two vendors, and no device cgroup": {nil, func(h *host) {
			h.slurm = slurmconf.Node{Listed: true, Gres: "gpu:4"}
			require.NoError(t, os.WriteFile(h.root+"/dev/kfd", nil, 0o666))
		}},
	} {
		h := newHost(t, "", 0, 1)
		c.harm(h)
		s := h.begin(1, 0)
		result := s.launch(h.node(c.usable...), s.grant("0"), config.Request{Mode: nvidia.Exclusive, MPS: true})[0]
		assert.ErrorContains(t, result.Err, "to mps: ", name)
		s.die()
	}
}

func TestRepairBeforeAStepStopsOnlyTheDaemonsOnItsGPUs(t *testing.T) {
	h := newHost(t, "", 0, 1)
	dead, next := h.begin(1, 0), h.begin(2, 0)
	_, err := dead.startMPS()
	require.NoError(t, err)
	dead.die()
	require.NoError(t, next.claim("", 1))
	assert.FileExists(t, h.path("steps/"+dead.directory+"/mps0"))
	require.NoError(t, next.claim("", 0))
	assert.Empty(t, h.leftovers())
}
