package cmode_test

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

func TestStepTrustsOnlyTheListThatSlurmOverwrites(t *testing.T) {
	for id, trusted := range map[uint32]string{
		0: "SLURM_STEP_GPUS", cmode.BatchStep: "SLURM_JOB_GPUS", cmode.InteractiveStep: "SLURM_JOB_GPUS",
	} {
		for _, name := range []string{"SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"} {
			_, hasGPU := cmode.Step{ID: id}.Grant(map[string]string{name: "0"})
			assert.Equal(t, name == trusted, hasGPU, "step %x, %s", id, name)
		}
	}
}

func TestWhichGPUsAreTheTasks(t *testing.T) {
	for name, c := range map[string]struct {
		usable      []int
		list        string
		modes, fail string
	}{
		"the fence outranks the list":  {[]int{7}, "0", "EESE", ""},
		"a task has part of the list":  {[]int{0}, "1,3", "ESEE", ""},
		"the whole node":               {nil, "0,1,2,3", "SSSS", ""},
		"no fence: NVML's indices":     {nil, "3,0", "SEES", ""},
		"no fence, and no such index":  {nil, "0,4", "EEEE", "the driver lists only 4 GPUs"},
		"a GPU missing from gres.conf": {[]int{0, 5}, "0", "EEEE", "gres.conf must list every GPU"},
		"everything fenced off":        {[]int{9}, "0", "EEEE", "can use no /dev/nvidiaN"},
		"a list that repeats":          {[]int{0, 5}, "0,0", "EEEE", `cannot read Slurm's list of GPUs, "0,0"`},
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
	grant, _ := s.Grant(map[string]string{"SLURM_STEP_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"})
	_, err := s.ask(h.node(0, 2), grant, nvidia.Shared)
	assert.ErrorContains(t, err, "gres.conf must list every GPU")
	assert.Equal(t, "EEE", h.modes())
}

func TestUnfencedNodeWithTwoVendorsChangesNothing(t *testing.T) {
	h := newHost(t, "", 0, 1)
	require.NoError(t, os.WriteFile(h.root+"/dev/kfd", nil, 0o666))
	h.slurm = slurmconf.Node{Listed: true, Gres: "gpu:a100:2,gpu:mi250:2"}
	s := h.begin(1, 0)
	defer s.die()
	outcome, err := s.ask(h.node(), s.grant("0"), nvidia.Shared)
	require.NoError(t, err)
	assert.Contains(t, outcome.Warning, "several vendors")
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
	for _, trouble := range []error{nvidia.ErrFenced, errDriver} {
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

func TestMIGInstanceGetsAWarningAndNoMode(t *testing.T) {
	h := newHost(t, "", 0, 1, 2)
	h.driver.GPUs[0].MIG = true
	s := h.begin(1, 0)
	defer s.die()
	for _, c := range []struct {
		usable  []int
		list    string
		inForce bool
		modes   string
	}{{[]int{0}, "0", false, "EEE"}, {nil, "2", false, "EEE"}, {[]int{0, 1}, "0,1", true, "ESE"}} {
		outcome, err := s.ask(h.node(c.usable...), s.grant(c.list), nvidia.Shared)
		require.NoError(t, err)
		assert.Contains(t, outcome.Warning, "MIG")
		assert.Equal(t, c.inForce, outcome.InForce)
		assert.Equal(t, c.modes, h.modes())
	}
}

func FuzzGPUList(f *testing.F) {
	for _, seed := range []string{"0", "3,1,2", "", "0,,1", "0-3", "-1", "1,01", "99999999999999999999", strings.Repeat("0", 1024)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		positions, err := cmode.ParseList(text)
		if err != nil {
			requireShortPlainLine(t, err)
			return
		}
		require.Regexp(t, `^\d+(,\d+)*$`, text)
		require.Less(t, len(text), 1024, "the hook may have cut it")
		slices.Sort(positions)
		require.Len(t, slices.Compact(positions), strings.Count(text, ",")+1)
	})
}
