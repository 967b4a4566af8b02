package test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseEachStepStartsNVMLOnce(t *testing.T) {
	r := rig.Usual(t)
	for script, starts := range map[string]int{
		"srun -w n1 --gres gpu:4 true":                                                                 0,
		"srun -w n1 -n32 --gres gpu:4 --gpu_cmode=shared true":                                         1,
		"sbatch -w n1 --gres gpu:4 --gpu_cmode=shared --wrap 'for i in $(seq 10); do srun true; done'": 13, // two for the job-wide mode
		"srun -w n1 -n4 --gpus-per-task=1 --gpu_cmode=shared true":                                     1,
	} {
		before := r.N1.Calls("nvmlInit")
		r.OK(script)
		r.AllEnded()
		assert.Equal(t, starts, r.N1.Calls("nvmlInit")-before, script)
	}
}

func TestAllTasksOfAStepShareOneWorker(t *testing.T) {
	forEachFencing(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		spyOn(r, r.N1)
		r.Prints("srun -w n1 -n32 --gres gpu:2 --gpu_cmode=shared printenv SLURM_STEP_GPU_CMODE", slices.Repeat([]string{"shared"}, 32)...)
		r.AllEnded()
		assert.Equal(t, map[bool][]string{false: {"prolog", "step"}, true: {"prolog", "step", "epilog"}}[r.Options.Unfenced], r.N1.WorkerVerbs())
		assert.Equal(t, 1+r.N1.Calls("nvmlShutdown"), r.N1.Calls("nvmlInit"))
		assert.Equal(t, r.Options.Unfenced, r.N1.Calls("nvmlShutdown") == 1)
	})
}
