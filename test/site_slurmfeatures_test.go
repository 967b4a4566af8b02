package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// How a cluster can differ from the usual one, which has proctrack/cgroup and PrologFlags=contain.
var (
	noContain = cluster.Options{Conf: []string{"PrologFlags="}, Lookout: true}
	linuxproc = cluster.Options{Conf: []string{"PrologFlags=", "ProctrackType=proctrack/linuxproc"}, Lookout: true}
)

// container gives each job its own /tmp and /dev/shm.
func container() string {
	if cluster.Slurm() >= 2511 {
		return "NamespaceType=namespace/tmpfs"
	}
	return "JobContainerType=job_container/tmpfs"
}

// setUp is a cluster's options, and what they need of Slurm.
type setUp struct {
	cluster.Options
	since   int // a release, such as 2405
	needsV2 bool
}

func setUps() map[string]setUp {
	return map[string]setUp{
		"cgroup":            {},
		"linuxproc":         {Options: linuxproc},
		"no_contain":        {Options: noContain},
		"memory":            {Options: cluster.Options{Conf: []string{"SelectTypeParameters=CR_CPU_Memory", "DefMemPerNode=64"}, Memory: true}},
		"configless":        {Options: cluster.Options{Configless: true}},
		"job_container":     {Options: cluster.Options{Conf: []string{container()}}},
		"contain_spank":     {Options: cluster.Options{Conf: []string{container(), "SlurmdParameters=config_overrides,contain_spank"}}, since: 2405},
		"RunInJob":          {Options: cluster.Options{Conf: []string{"PrologFlags=RunInJob"}}, since: 2405},
		"wait_for_children": {since: 2505, needsV2: true},
		"pid_namespace":     {Options: cluster.Options{Namespaces: "CLONE_NEWNS, CLONE_NEWPID"}, since: 2511, needsV2: true},
		// To deny a GPU there, Slurm needs BPF tokens, which a build on Debian 12 lacks.
		"user_namespace": {
			Options: cluster.Options{Namespaces: "CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER", NoDeviceCgroup: true, Devices: []int{0}},
			since:   2511, needsV2: true,
		},
	}
}

// missing returns why the set-up cannot run here, or "".
func (s setUp) missing() string {
	switch err := cluster.Available(); {
	case err != nil:
		return err.Error()
	case cluster.Slurm() < s.since:
		return fmt.Sprintf("it needs Slurm %d.%02d or later", s.since/100, s.since%100)
	case s.needsV2 && !cluster.CgroupV2():
		return "it needs cgroup v2"
	}
	return ""
}

// forEach runs a test on a cluster for each of the named set-ups, and skips those that cannot run here.
func forEach(t *testing.T, names string, test func(t *testing.T, r *rig.Rig)) {
	t.Parallel()
	var reasons []string
	for name := range strings.FieldsSeq(names) {
		s, known := setUps()[name]
		require.True(t, known, "there is no set-up named %q", name)
		s.Lookout = true
		reasons = append(reasons, s.missing())
		t.Run(name, func(t *testing.T) {
			if s.missing() != "" {
				t.Skip(s.missing())
			}
			test(t, rig.Own(t, s.Options))
		})
	}
	require.NotEmpty(t, reasons, "name a set-up")
	if !slices.Contains(reasons, "") {
		t.Skip(reasons[0]) // or a test that has run nothing would pass
	}
}

// The promises hold under each of Slurm's features that moves the hooks or their files.
func TestPromisesHoldUnderSlurmsFeatures(t *testing.T) {
	forEach(t, "no_contain memory configless job_container contain_spank RunInJob pid_namespace", func(t *testing.T, r *rig.Rig) {
		r.Write("task", firstRankLeaves)
		r.Prints("srun -w n1 -n3 --gres gpu:1 --gpu_cmode=shared ./task", shared, shared)
		assert.Equal(t, "EEEE", r.N1.Modes())

		// With a memory controller in a cgroup namespace, Slurm 22.05 adds errors of its own to the output.
		out := r.Batch("sbatch -w n1 --gres gpu:2 --gpu_cmode=shared", "exec >modes; srun --gres gpu:1 --gpu_cmode=prohibited $Q; $Q")
		assert.Equal(t, lines(prohibited, shared, shared), r.Read("modes"))
		assert.Empty(t, rig.Messages(out))
		if !strings.Contains(lines(r.Options.Conf...), "PrologFlags=") {
			assert.Contains(t, r.N1.Log(), "step extern (alice): GPU-n1-1 (/dev/nvidia1): exclusive -> shared")
		}
		check := r.N1.Root("gpu-cmode check")
		assert.Zero(t, check.Code, check)
	})
}

// The driver takes a change only from the machine's own root, which there is the extern step alone.
func TestPromiseInAUserNamespaceOnlyTheJobWideModeCanChangeAGPU(t *testing.T) {
	forEach(t, "user_namespace", func(t *testing.T, r *rig.Rig) {
		assert.Equal(t, lines(shared, shared), r.Batch("sbatch -w n1 --gres gpu:1 --gpu_cmode=shared", "$Q; srun $Q"))
		r.Prints("salloc -w n1 --gres gpu:1 --gpu_cmode=prohibited srun $Q", prohibited)
		refusal := []string{"n1: cannot set /dev/nvidia0 to shared: nvmlDeviceSetComputeMode: Insufficient Permissions: " +
			"the job has its own user namespace, so ask for the mode on sbatch or salloc"}
		assert.Equal(t, refusal, r.Refused("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q"))
		assert.Equal(t, refusal, r.Refused("salloc -w n1 --gres gpu:1 --gpu_cmode=prohibited srun --gpu_cmode=shared $Q"))
		assertServed(t, withMPS(r).OK("srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app"), "n1-0", 1)
	})
}

func TestPromiseInteractiveStepIsLikeABatchScript(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: []string{
		"LaunchParameters=use_interactive_step", `InteractiveStepOptions="--interactive --preserve-env /cluster/home/shell"`,
	}})
	r.Write("shell", "#!/bin/bash\n$Q; srun --gres gpu:1 --gpu_cmode=prohibited $Q; $Q")
	r.Prints("SLURM_STEP_GPUS=0,1,2,3 salloc -w n1 --gres gpu:2 --gpu_cmode=shared", shared, shared, prohibited, shared, shared)
	assert.Contains(t, r.N1.Log(), "step interactive (alice)")
}
