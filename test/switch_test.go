package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseResetMakesNoGPUStricterUnderARunningJob(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]cluster.Options{"usual": {}, "Slurm's defaults": {Conf: noContain.Conf, Unfenced: true}} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, options)
			r.N1.SetModes("SSSS")
			// Without contain, nothing on the node shows this job.
			job := allocate(r, "-w n1 --gres gpu:1")
			r.Admin(r.N1, "SQUEUE_PARTITION=Viz gpu-cmode reset")
			assert.Contains(t, r.Admin(r.N1, "gpu-cmode status"), "GPU-n1-0  shared (exclusive is due)")
			assert.Zero(t, r.N1.Root("gpu-cmode check").Code)

			srun := "srun --jobid " + job
			r.Prints(srun+" cuda-modes; "+srun+" --gpu_cmode=prohibited cuda-modes", "modes shared", "modes prohibited")
			r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
			r.Settled()
			r.Prints(srun+" cuda-modes", "modes shared")
			assert.Equal(t, "SESS", r.N1.Modes())
			r.OK("scancel " + job)
		})
	}
}

func TestResetInAPrologGivesTheDefaultToTheJobThatStarts(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: []string{"Prolog=/cluster/bin/prolog"}, Commands: map[string]string{"prolog": "#!/bin/sh\n/usr/sbin/gpu-cmode reset"}})
	r.N1.SetModes("SSSS")
	first := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 bash -c '$Q; hold a'")
	r.N1.SetModes("SSSS")
	r.Prints("srun -w n1 --gres gpu:1 $Q", exclusive)
	assert.Equal(t, "SESS", r.N1.Modes())
	assert.Equal(t, exclusive, first.Finish().Out)
}

func TestResetAndTheHealthCheckWorkWhileTheControllerIsDown(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 hold a")
	r.Admin(r.Login, "kill -STOP $(cat /run/slurmctld.pid)")
	var resets []*cluster.Process
	for _, node := range r.Nodes() {
		node.SetModes("SSSS")
		resets = append(resets, node.Start("root", "gpu-cmode reset && gpu-cmode check --node-only"))
	}
	for _, reset := range resets {
		assert.Zero(t, reset.Wait().Code, reset.Wait())
	}
	assert.Equal(t, "SSSS EEEE", r.N1.Modes()+" "+r.N2.Modes())
	r.Admin(r.Login, "kill -CONT $(cat /run/slurmctld.pid)")
	job.Finish()
}

func TestPromiseGPUThatIsLeftTooStrictTakesNoJobInSilence(t *testing.T) {
	forEachFencing(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		failRestore(t, r, "error 999")
		refusal := []string{"n1: an earlier step has left a GPU prohibited: cannot restore /dev/nvidia0 to exclusive: " +
			"nvmlDeviceSetComputeMode: Unknown Error: use another node, and tell your administrator"}
		assert.Equal(t, refusal, r.Refused("srun -w n1 --gres gpu:1 echo ran"))
		assert.Equal(t, refusal, rig.Messages(r.Batch("sbatch -w n1 --gres gpu:1", "echo ran")))
		r.Prints("srun -w n1 echo ran", "ran")

		r.N1.SetModes("SEEE")
		r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes shared")
		r.AllEnded()
		assert.Equal(t, "idle idle", r.NodeStates())
		r.N1.Faults()
		r.Admin(r.N1, "gpu-cmode reset")
	})
}
