package test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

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

// forEach runs a test on a cluster for each of the named set-ups that this Slurm has.
func forEach(t *testing.T, names string, test func(t *testing.T, r *rig.Rig)) {
	t.Parallel()
	setUps := map[string]cluster.Options{
		"cgroup":        {},
		"linuxproc":     linuxproc,
		"no_contain":    noContain,
		"memory":        {Conf: []string{"SelectTypeParameters=CR_CPU_Memory", "DefMemPerNode=64"}, Memory: true},
		"configless":    {Configless: true},
		"job_container": {Conf: []string{container()}},
	}
	if cluster.Slurm() >= 2405 {
		setUps["contain_spank"] = cluster.Options{Conf: []string{container(), "SlurmdParameters=config_overrides,contain_spank"}}
		setUps["RunInJob"] = cluster.Options{Conf: []string{"PrologFlags=RunInJob"}}
	}
	if cluster.Slurm() >= 2505 && cluster.CgroupV2() {
		setUps["wait_for_children"] = cluster.Options{}
	}
	if cluster.Slurm() >= 2511 && cluster.CgroupV2() {
		setUps["pid_namespace"] = cluster.Options{Namespaces: "CLONE_NEWNS, CLONE_NEWPID"}
		// To fence a GPU there, Slurm needs BPF tokens, which a build on Debian 12 lacks.
		setUps["user_namespace"] = cluster.Options{Namespaces: "CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER", Unfenced: true, Devices: []int{0}}
	}
	for name := range strings.FieldsSeq(names) {
		if options, ok := setUps[name]; ok {
			options.Lookout = true
			t.Run(name, func(t *testing.T) { test(t, rig.Own(t, options)) })
		}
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
