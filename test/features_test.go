package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// The promises hold under each of Slurm's features that moves the hooks or their files.
func TestPromisesHoldUnderSlurmsFeatures(t *testing.T) {
	t.Parallel()
	container := []string{"PrologFlags=contain", "ProctrackType=proctrack/cgroup", "JobContainerType=job_container/tmpfs"}
	if cluster.Slurm() >= 2511 {
		container[2] = "NamespaceType=namespace/tmpfs"
	}
	features := map[string]cluster.Options{
		"configless":    {Configless: true, Conf: contain.Conf},
		"job_container": {Conf: container},
	}
	if cluster.Slurm() >= 2405 {
		features["contain_spank"] = cluster.Options{Conf: append([]string{"SlurmdParameters=config_overrides,contain_spank"}, container...)}
		features["RunInJob"] = cluster.Options{Conf: []string{"PrologFlags=RunInJob", "ProctrackType=proctrack/cgroup"}}
	}
	for name, options := range features {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, options)
			r.Write("task", firstRankLeaves)
			r.Prints("srun -w n1 -n3 --gres gpu:1 --gpu_cmode=shared ./task", shared, shared)
			assert.Equal(t, "EEEE", r.N1.Modes())

			out := r.Batch("sbatch -w n1 --gres gpu:2 --gpu_cmode=shared", "srun --gres gpu:1 --gpu_cmode=prohibited $Q; $Q")
			assert.Equal(t, lines(prohibited, shared, shared), out)
			if name != "RunInJob" {
				assert.Contains(t, r.N1.Log(), "step extern (alice): GPU-n1-1 (/dev/nvidia1): exclusive -> shared")
			}
			check := r.N1.Root("gpu-cmode check")
			assert.Zero(t, check.Code, check)
		})
	}
}

func TestPromiseInteractiveStepIsLikeABatchScript(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: []string{
		"LaunchParameters=use_interactive_step", `InteractiveStepOptions="--interactive --preserve-env /cluster/home/shell"`,
	}})
	r.Write("shell", "#!/bin/bash\n$Q; srun --gres gpu:1 --gpu_cmode=prohibited $Q; $Q")
	r.Prints("SLURM_STEP_GPUS=0,1,2,3 salloc -w n1 --gres gpu:2 --gpu_cmode=shared", shared, shared, prohibited, shared, shared)
	assert.Contains(t, r.N1.Log(), "step interactive (alice)")
}
