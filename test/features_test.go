package test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// container gives each job its own /tmp and /dev/shm.
func container() []string {
	if cluster.Slurm() >= 2511 {
		return append([]string{"NamespaceType=namespace/tmpfs"}, contain.Conf...)
	}
	return append([]string{"JobContainerType=job_container/tmpfs"}, contain.Conf...)
}

// forEach runs a test on a cluster for each of the named set-ups that this Slurm has.
func forEach(t *testing.T, names string, test func(t *testing.T, r *rig.Rig)) {
	t.Parallel()
	const cgroup = "ProctrackType=proctrack/cgroup"
	setUps := map[string]cluster.Options{
		"linuxproc":     {},
		"cgroup":        {Conf: []string{cgroup}},
		"memory":        {Conf: []string{cgroup, "SelectTypeParameters=CR_CPU_Memory", "DefMemPerNode=64"}, Memory: true},
		"configless":    {Configless: true, Conf: contain.Conf},
		"job_container": {Conf: container()},
	}
	if cluster.Slurm() >= 2405 {
		setUps["contain_spank"] = cluster.Options{Conf: append(container(), "SlurmdParameters=config_overrides,contain_spank")}
		setUps["RunInJob"] = cluster.Options{Conf: []string{"PrologFlags=RunInJob", cgroup}}
	}
	for name := range strings.FieldsSeq(names) {
		if options, ok := setUps[name]; ok {
			t.Run(name, func(t *testing.T) { test(t, rig.Own(t, options)) })
		}
	}
}

// The promises hold under each of Slurm's features that moves the hooks or their files.
func TestPromisesHoldUnderSlurmsFeatures(t *testing.T) {
	forEach(t, "memory configless job_container contain_spank RunInJob", func(t *testing.T, r *rig.Rig) {
		r.Write("task", firstRankLeaves)
		r.Prints("srun -w n1 -n3 --gres gpu:1 --gpu_cmode=shared ./task", shared, shared)
		assert.Equal(t, "EEEE", r.N1.Modes())

		// With a memory controller in a cgroup namespace, Slurm 22.05 adds errors of its own to the output.
		out := r.Batch("sbatch -w n1 --gres gpu:2 --gpu_cmode=shared", "exec >modes; srun --gres gpu:1 --gpu_cmode=prohibited $Q; $Q")
		assert.Equal(t, lines(prohibited, shared, shared), r.Read("modes"))
		assert.Empty(t, rig.Messages(out))
		if slices.Contains(r.Options.Conf, "PrologFlags=contain") {
			assert.Contains(t, r.N1.Log(), "step extern (alice): GPU-n1-1 (/dev/nvidia1): exclusive -> shared")
		}
		check := r.N1.Root("gpu-cmode check")
		assert.Zero(t, check.Code, check)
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
