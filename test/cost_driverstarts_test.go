package test

import (
	"fmt"
	"os"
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
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		if r.Options.NoDeviceCgroup && cluster.Slowness() > 1 {
			t.Skip("without a device cgroup the worker stays for only a second, and 32 tasks take longer than that under emulation")
		}
		spyOn(r, r.N1)
		r.Prints("srun -w n1 -n32 --gres gpu:2 --gpu_cmode=shared printenv SLURM_STEP_GPU_CMODE", slices.Repeat([]string{"shared"}, 32)...)
		r.AllEnded()
		assert.Equal(t, map[bool][]string{false: {"prolog", "step"}, true: {"prolog", "step", "epilog"}}[r.Options.NoDeviceCgroup], r.N1.WorkerVerbs())
		assert.Equal(t, 1, r.N1.Calls("nvmlInit"))
	})
}

func TestInnerStepStartsNVMLOnceHoweverLongItRuns(t *testing.T) {
	withAndWithoutDeviceCgroup(t, noContain, func(t *testing.T, r *rig.Rig) {
		job := r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=shared --wrap 'hold a; srun true; srun sleep 2; hold b'")
		r.Reached("a")
		before := r.N1.Calls("nvmlInit")
		r.Continue("a")
		r.Reached("b")
		assert.Equal(t, 2, r.N1.Calls("nvmlInit")-before)
		r.Continue("b")
		r.Ended(job)
	})
}

func TestScriptsInnerStepsKeepNoWorker(t *testing.T) {
	t.Parallel()
	steps := 100 / cluster.Slowness()
	for workers, options := range map[int]cluster.Options{1: {}, 0: {NoDeviceCgroup: true}} {
		t.Run(fmt.Sprint("ConstrainDevices=", !options.NoDeviceCgroup), func(t *testing.T) {
			r := rig.Own(t, options)
			r.OK(fmt.Sprintf(`sbatch -w n1 --gres gpu:1 --gpu_cmode=shared -o out --wrap 'exec 9>gate; flock 9
				for i in $(seq %d); do srun --overlap sh -c "echo >>started; flock -s gate cuda-modes" 9>&- & done; hold a; flock -u 9; wait'`, steps))
			r.Until("all steps run", func() bool { started, _ := os.ReadFile(r.Home("started")); return len(started) == steps })
			r.Until(fmt.Sprint(workers, " workers are left"), func() bool { return len(r.N1.Workers()) == workers })
			r.Continue("a")
			r.AllEnded()
			assert.Equal(t, lines(slices.Repeat([]string{"modes shared"}, steps)...), r.Read("out"))
		})
	}
}
