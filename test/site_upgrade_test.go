package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromisePendingResetAndNotesSurviveAnUpgrade(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		install(r, "released.so")
		r.N1.SetModes("SSSS")
		old := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold a")
		job := allocate(r, "-w n1 --gres gpu:1 --gpu_cmode=prohibited")
		modesBecome(r, "PPSS", "EEEE")
		plain := allocate(r, "-w n1 --gres gpu:1")
		r.Admin(r.N1, "/kit/released-gpu-cmode reset")
		assert.Equal(t, `{"version":1,"index":2}`, r.Admin(r.N1, "cat /run/gpu_cmode/due2"))

		install(r, "gpu_cmode.so")
		r.Prints("srun --jobid "+job+" cuda-modes; srun --jobid "+plain+" cuda-modes", "modes prohibited", "modes shared")
		r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
		assert.Contains(t, r.Admin(r.N1, "gpu-cmode status"), "GPU-n1-2  shared (a reset to exclusive is pending)")
		old.Finish()
		r.OK("scancel " + job + " " + plain)
	})
}

func TestPluginCanBeReplacedUnderARunningStep(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared bash -c 'hold a; $Q'")
	// The new file differs, and the old one is gone from the disk.
	r.Admin(r.N1, `cd /usr/lib/*/slurm-wlm && (cat gpu_cmode.so; echo newer) >new && mv new gpu_cmode.so`)
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited $Q", prohibited)
	assert.Equal(t, cluster.Result{Out: shared}, job.Finish())
	assert.Equal(t, "EEEE", r.N1.Modes())
}

// install replaces the plugin on every host, as a package manager does.
func install(r *rig.Rig, file string) {
	for _, host := range append(r.Nodes(), r.Login) {
		r.Admin(host, "cd /usr/lib/*/slurm-wlm && cp /kit/"+file+" new && mv new gpu_cmode.so")
	}
}

func TestPromiseOldAndNewStepsHoldAnMPSDaemonTogether(t *testing.T) {
	t.Parallel()
	for _, last := range []string{"old", "new"} {
		t.Run("the "+last+" step ends last", func(t *testing.T) {
			r := rig.Own(t, cluster.Options{Plugin: allowMPS})
			install(r, "released.so")
			job := allocate(r, "-w n1 --gres gpu:1")
			srun := "srun --overlap --gpu_cmode=mps --jobid " + job + " "
			steps := map[string]*rig.Held{"old": r.Hold("alice", "old", srun+"bash -c 'hold old; cuda-app'")}
			install(r, "gpu_cmode.so")
			steps["new"] = r.Hold("alice", "new", srun+"bash -c 'hold new; cuda-app'")
			require.Len(t, r.N1.Daemons(), 1)
			first := steps[map[string]string{"old": "new", "new": "old"}[last]].Finish()
			second := steps[last].Finish()
			assertServed(t, lines(first.Out, second.Out), "n1-0 n1-0", 1)
			assert.Empty(t, first.Err+second.Err)
			assert.Empty(t, r.N1.Traces())
			r.OK("scancel " + job)
		})
	}
}

// The worker is the old program, but its helper is the new one.
func TestPromiseMPSStepThatIsStartingRunsThroughAnUpgrade(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: allowMPS + " timeout=3600"})
	job := allocate(r, "-w n1 --gres gpu:1")
	var steps []*cluster.Process
	for _, name := range []string{"starts", "joins"} {
		install(r, "released.so")
		r.N1.Faults("nvmlDeviceGetComputeMode 0 hang 0")
		calls := r.N1.Calls("nvmlDeviceGetComputeMode")
		steps = append(steps, r.Login.Start("alice", "srun --overlap --gpu_cmode=mps --jobid "+job+" cuda-app hold "+name))
		r.Until("the old worker is in the driver", func() bool { return r.N1.Calls("nvmlDeviceGetComputeMode") > calls })
		install(r, "gpu_cmode.so")
		r.N1.Faults()
		r.Reached(name)
	}
	r.Continue("starts")
	r.Continue("joins")
	assertServed(t, lines(steps[0].Wait().Out, steps[1].Wait().Out), "n1-0 n1-0", 1)
	r.OK("scancel " + job)
}

func TestPromiseJobWithWorkersAndADaemonRunsThroughAnUpgrade(t *testing.T) {
	t.Parallel()
	for name, killWorkers := range map[string]bool{"its workers release": false, "new workers release": true} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, cluster.Options{Plugin: allowMPS + " default=shared"})
			install(r, "released.so")
			r.N1.SetModes("SSSS")
			r.N2.SetModes("SSSS")
			job := r.OK(`sbatch --parsable -o out -N2 --gres gpu:2 --gpu_cmode=mps --wrap '
				srun -N1 -w n2 --gres gpu:1 --gpu_cmode=prohibited hold b &
				srun -N1 -w n1 --gres gpu:1 cuda-app hold a
				srun -N1 -w n1 --gres gpu:1 cuda-app; env -u SLURM_GPU_CMODE srun -N1 -w n1 cuda-app; cuda-app; wait; hold c'`)
			r.Reached("a")
			r.Reached("b")
			modesBecome(r, "EESS", "PESS")
			r.Until("only the script and the inner step have a worker", func() bool { return len(r.N1.Workers()) == 2 })
			require.Len(t, r.N1.Daemons(), 1)

			install(r, "gpu_cmode.so")
			assert.Contains(t, r.Admin(r.N1, "gpu-cmode reset; gpu-cmode status"), "exclusive, mps (pid "+r.N1.Daemons()[0]+")")
			if killWorkers {
				kill(r, r.N1.Workers()...)
			}
			r.Continue("a")
			r.Continue("b")
			r.Reached("c")
			modesBecome(r, "EESS", "EESS")
			r.Continue("c")
			r.Ended(job)
			assertServed(t, r.Read("out"), "n1-0 n1-0 n1-0 n1-0", 1)
			modesBecome(r, "SSSS", "SSSS")
			assert.NotRegexp(t, "gpu_cmode: .*cannot", r.N1.Log()+r.N2.Log())
			r.N1.SetModes("EEEE")
			r.N2.SetModes("EEEE")
		})
	}
}
