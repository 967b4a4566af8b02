package cmode_test

import (
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

func TestStepTrustsOnlyTheListThatSlurmOverwrites(t *testing.T) {
	for id, trusted := range map[uint32]string{
		0: "SLURM_STEP_GPUS", claims.BatchStep: "SLURM_JOB_GPUS", claims.InteractiveStep: "SLURM_JOB_GPUS",
	} {
		for _, name := range []string{"SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"} {
			assert.Equal(t, name == trusted, cmode.GrantOf(claims.Step{ID: id}, map[string]string{name: "0"}).Assigned != "", "step %x, %s", id, name)
		}
	}
}

func TestWhichGPUsAreTheTasks(t *testing.T) {
	for name, c := range map[string]struct {
		usable      []int
		list        string
		modes, fail string
	}{
		"the device cgroup outranks Slurm's numbers": {[]int{7}, "0", "EESE", ""},
		"a task has part of the step's GPUs":         {[]int{0}, "1,3", "ESEE", ""},
		"the whole node":                             {nil, "0,1,2,3", "SSSS", ""},
		"no device cgroup: NVML's indices":           {nil, "3,0", "SEES", ""},
		"no device cgroup, and no such index":        {nil, "0,4", "EEEE", "the driver lists only 4 GPUs"},
		"a GPU missing from gres.conf":               {[]int{0, 5}, "0", "EEEE", "but Slurm gave it"},
		"everything is denied":                       {[]int{9}, "0", "EEEE", "can use no /dev/nvidiaN"},
		"a list that repeats":                        {[]int{0, 5}, "0,0", "EEEE", `cannot read Slurm's list of GPUs, "0,0"`},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, "", 5, 0, 7, 2)
			s := h.begin(1, 0)
			defer s.die()
			_, err := s.ask(h.node(c.usable...), s.grant(c.list), nvidia.Shared)
			if c.fail == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, c.fail)
			}
			assert.Equal(t, c.modes, h.modes())
		})
	}
}

func TestGPUThatSlurmLeftOutIsFoundAmongMIGInstancesToo(t *testing.T) {
	h := newHost(t, "", 0, 1, 2)
	h.driver.GPUs[0].MIG = true
	s := h.begin(1, 0)
	defer s.die()
	grant := cmode.GrantOf(s.Step, map[string]string{"SLURM_STEP_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"})
	_, err := s.ask(h.node(0, 2), grant, nvidia.Shared)
	assert.ErrorContains(t, err, "but Slurm gave it")
	assert.Equal(t, "EEE", h.modes())
}

func TestNodeWithTwoVendorsAndNoDeviceCgroupChangesNothing(t *testing.T) {
	h := newHost(t, "", 0, 1)
	require.NoError(t, os.WriteFile(h.root+"/dev/kfd", nil, 0o666))
	h.slurm = slurmconf.Node{Listed: true, Gres: "gpu:a100:2,gpu:mi250:2"}
	s := h.begin(1, 0)
	defer s.die()
	_, err := s.ask(h.node(), s.grant("0"), nvidia.Shared)
	assert.ErrorContains(t, err, "several vendors")
	assert.Equal(t, "EE", h.modes())
}

func TestRestoreFindsItsGPUWhenTheGuessIsWrongAndAnotherHangs(t *testing.T) {
	h := newHost(t, "", 2, 0, 1)
	s := h.begin(1, 0)
	require.NoError(t, s.claim(nvidia.Shared, 2))
	s.die()
	h.failOn("Describe", hang)
	failures, _ := h.epilog(1)
	assert.Empty(t, failures)
	assert.Equal(t, "EEE", h.modes())
}

func TestAnotherGPUsTroubleMattersOnlyToThoseWhoWantIt(t *testing.T) {
	for _, trouble := range []error{nvidia.ErrDenied, errDriver} {
		h := newHost(t, "", 0, 1)
		h.failOn("Describe", func() error { return trouble })
		s := h.begin(1, 0)
		assert.NoError(t, s.claim(nvidia.Shared, 1))
		assert.ErrorContains(t, s.claim(nvidia.Shared, 0), "cannot set /dev/nvidia0 to shared")
		assert.Equal(t, "ES", h.modes())
		s.die()
	}
}

func TestGPUThatOthersMayShareNeverChanges(t *testing.T) {
	for _, marker := range []string{"SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"} {
		h := newHost(t, "", 0, 1)
		h.slurm.Gres = "gpu,shard,mps"
		s := h.begin(1, 0)
		_, err := s.ask(h.node(0), s.grant("0", marker), nvidia.Shared)
		assert.ErrorContains(t, err, marker+" is set), so it stays exclusive")
		outcome, err := s.ask(h.node(0), s.grant("0", marker), nvidia.Exclusive)
		assert.NoError(t, err)
		assert.True(t, outcome.InForce)
		assert.Empty(t, s.end())
		assert.Empty(t, h.log)
	}
}

func TestGPUWithoutModesIsSharedAndNothingElse(t *testing.T) {
	const kfd = -1 // as the test's device cgroup calls /dev/kfd
	for name, c := range map[string]struct {
		usable      []int
		list, modes string
	}{
		"a MIG instance":       {[]int{0}, "0", "EEE"},
		"beside a whole GPU":   {[]int{0, 1}, "0,1", "ESE"},
		"another vendor's GPU": {[]int{kfd}, "3", "EEE"},
	} {
		h := newHost(t, "", 0, 1, 2)
		require.NoError(t, os.WriteFile(h.root+"/dev/kfd", nil, 0o666))
		h.driver.GPUs[0].MIG = true
		s := h.begin(1, 0)
		for _, mode := range []nvidia.Mode{nvidia.Exclusive, nvidia.Prohibited} {
			_, err := s.ask(h.node(c.usable...), s.grant(c.list), mode)
			assert.ErrorContains(t, err, "no compute modes: ask for shared", name)
		}
		assert.Equal(t, "EEE", h.modes(), name)
		result, err := s.ask(h.node(c.usable...), s.grant(c.list), nvidia.Shared)
		require.NoError(t, err, name)
		assert.True(t, result.InForce, name)
		assert.Equal(t, c.modes, h.modes(), name)
		assert.Empty(t, s.end())

		partitions := decide.Ask{Request: config.Request{Mode: nvidia.Prohibited}, Source: decide.FromPartition}
		assert.NoError(t, s.launchWith(h.node(c.usable...), s.grant(c.list), partitions)[0].Err, name)
		s.die()
	}
}

func TestUnknownGPUsStayUnchangedAndOnlyAnUnmetRequestIsRefused(t *testing.T) {
	h := newHost(t, "", 0, 1)
	h.driver.GPUs[1].Model = "faster"
	s := h.begin(1, 0)
	_, err := s.ask(h.node(), s.grant("0"), nvidia.Exclusive)
	assert.NoError(t, err)
	h.driver.Poke(0, nvidia.Shared)
	_, err = s.ask(h.node(), s.grant("0"), nvidia.Shared)
	assert.EqualError(t, err, "cannot set /dev/nvidia1 to shared: the node's GPUs are of different models, "+
		"and CUDA may number them otherwise than Slurm, so it stays exclusive: export CUDA_DEVICE_ORDER=PCI_BUS_ID before you submit")
	result := s.launchWith(h.node(), s.grant("0"), decide.Ask{Request: config.Request{Mode: nvidia.Prohibited}, Source: decide.FromPartition})[0]
	assert.Equal(t, cmode.Result{}, result)
	assert.Equal(t, "SE", h.modes())
	assert.Empty(t, h.leftovers())
}

func TestStepThatInheritsItsJobsModeGivesWayToEveryOtherStep(t *testing.T) {
	h := newHost(t, "", 0)
	h.slurm = slurmconf.Node{Gres: "gpu"}
	jobs := decide.Ask{Request: config.Request{Mode: nvidia.Shared}, Source: decide.FromJob}
	first, strong, second := h.begin(1, 0), h.begin(1, 1), h.begin(1, 2)
	noList := ofJob("0")
	require.NoError(t, first.launchWith(h.node(), noList, jobs)[0].Err)
	assert.Equal(t, "S", h.modes())
	require.NoError(t, strong.claim(nvidia.Prohibited, 0))
	result := second.launchWith(h.node(), second.grant("0"), jobs)[0]
	require.NoError(t, result.Err)
	assert.Equal(t, nvidia.Prohibited, result.Got.Mode)
	seen := h.modes()
	for _, s := range []*step{strong, first, second} {
		require.Empty(t, s.end())
		seen += h.modes()
	}
	assert.Equal(t, "PSSE", seen)
}

func TestStepThatInheritsMPSStartsNoDaemonUnderAnotherStepsMode(t *testing.T) {
	for _, mode := range []nvidia.Mode{nvidia.Shared, nvidia.Exclusive} {
		h := newHost(t, "", 0)
		strong, terminal := h.begin(1, 0), h.begin(1, 1)
		require.NoError(t, strong.claim(mode, 0))
		result := terminal.launchWith(h.node(), terminal.grant("0"), decide.Ask{Request: config.Request{Mode: nvidia.Exclusive, MPS: true}, Source: decide.FromJob})[0]
		assert.NoError(t, result.Err)
		assert.Equal(t, config.Request{Mode: mode}, result.Got)
		strong.die()
		terminal.die()
	}
}

func TestStepThatHasTurnedItsJobsGPUsDownRunsWhateverTheDriverDoes(t *testing.T) {
	h := newHost(t, "", 0, 1)
	h.slurm = slurmconf.Node{Gres: "gpu"}
	h.failOn("SetMode", lost)
	s := h.begin(1, 0)
	defer s.die()
	inherited := decide.Ask{Request: config.Request{Mode: nvidia.Shared}, Source: decide.FromVariable}
	for jobs, runs := range map[string]bool{"0": true, "0,1": false} {
		result := s.launchWith(h.node(), ofJob(jobs), inherited)[0]
		assert.Equal(t, runs, result.Err == nil, jobs)
	}
}

func TestStepWithNoRequestRunsOnALostGPUOnlyIfItsJobHoldsThatMode(t *testing.T) {
	takes := decide.Ask{Request: config.Request{Mode: nvidia.Shared}, Source: decide.FromJob}
	for name, c := range map[string]struct {
		holder  uint32
		devices []int
		left    nvidia.Mode // by an inner step that was not put back
		ask     decide.Ask
		runs    bool
	}{
		"its job holds both":   {1, []int{0, 1}, "", takes, true},
		"its job holds one":    {1, []int{1}, "", takes, false},
		"another job holds it": {2, []int{0, 1}, "", takes, false},
		"a restore has failed": {1, []int{0, 1}, nvidia.Prohibited, takes, false},
		"it has a request":     {1, []int{0, 1}, "", decide.Ask{Request: takes.Request}, false},
	} {
		h := newHost(t, "", 0, 1)
		script, inner, terminal := h.begin(c.holder, claims.BatchStep), h.begin(c.holder, 0), h.begin(1, 1)
		require.NoError(t, script.claim(nvidia.Shared, c.devices...))
		require.NoError(t, inner.claim(c.left, 0))
		inner.die()
		h.failOn("Describe", lost)
		result := terminal.launchWith(h.node(), terminal.grant("0,1"), c.ask)[0]
		assert.Equal(t, []bool{c.runs, c.runs}, []bool{result.Err == nil, result.InForce}, name)

		h.driver.Poke(0, nvidia.Prohibited)
		h.failOn("SetMode", lost)
		assert.Error(t, terminal.launchWith(h.node(), terminal.grant("0,1"), c.ask)[0].Err, "the driver says that it has another mode: "+name)
		script.die()
	}
}

func TestStepWithNoListAndNoRequestAsksOnlyIfSomethingIsLeft(t *testing.T) {
	h := newHost(t, "", 0, 1)
	var asked []time.Duration
	launch := func(list string, err error, usable ...int) {
		grant := cmode.Grant{OfJob: func(within time.Duration) (string, error) { asked = append(asked, within); return list, err }}
		require.NoError(t, h.begin(2, 0).launch(h.node(usable...), grant, config.Request{})[0].Err)
	}
	dead := h.begin(1, 0)
	require.NoError(t, dead.claim(nvidia.Prohibited, 0))
	launch("0,1", nil)
	dead.die()
	launch("0,1", nil, 9)
	assert.Empty(t, asked)
	launch("", assert.AnError)
	launch("1", nil)
	assert.Equal(t, "PE", h.modes())
	launch("0,1", nil)
	assert.Equal(t, "EE", h.modes())
	assert.Equal(t, slices.Repeat([]time.Duration{2 * time.Second}, 3), asked)
}

func TestTaskBesideAnUnmanagedCardGetsItsGPUByUUID(t *testing.T) {
	h := newHost(t, "", 0, 1, 2)
	h.slurm = slurmconf.Node{Listed: true, Constrained: true, Gres: "gpu:2"}
	h.slurm.GresConf.Files = [][]string{{"/dev/nvidia1"}, {"/dev/nvidia2"}}
	h.driver.Fault = func(_ string, device int) error { return map[int]error{1: nvidia.ErrDenied}[device] }
	s := h.begin(1, 0)
	defer s.die()
	result, err := s.ask(h.node(0, 2), s.grant("1"), nvidia.Shared)
	require.NoError(t, err)
	assert.Equal(t, "GPU-2", result.Visible)
	assert.Equal(t, "EES", h.modes())

	h.driver.Fault = nil
	h.driver.Poke(0, nvidia.Shared)
	require.NoError(t, h.reset())
	assert.Equal(t, "SES", h.modes(), "no reset changes that card")
}
