package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseGPUThatHangsTheDriversStartHarmsOnlyJobsThatMayOpenIt(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{Plugin: "timeout=" + timeout}, func(t *testing.T, r *rig.Rig) {
		undo := r.N1.HangAtStart(3)
		defer undo()
		const late = "the driver did not answer within"
		assert.Contains(t, lines(r.Refused("srun -w n1 --gres gpu:4 --gpu_cmode=shared true")...), late)
		r.Prints("srun -w n1 --gres gpu:1 echo ran", "ran")
		assert.Contains(t, r.N1.Root("gpu-cmode check").Err, late)
		if r.Options.NoDeviceCgroup {
			assert.Contains(t, lines(r.Refused("srun -w n1 "+ordinary+" true")...), late)
		} else {
			r.Prints("srun -w n1 "+ordinary+" cuda-modes", "modes shared")
			assert.Equal(t, "EEEE", r.N1.Modes())
			// Slurm has taken the extern step out of its device cgroup before it calls our last hook.
			// So the job-wide mode is put back only by the GPU's next job, which is inside its own.
			assert.Equal(t, "modes shared", r.Batch("sbatch -w n1 "+ordinary, "srun cuda-modes"))
			r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
			assert.Equal(t, "EEEE", r.N1.Modes())
		}
		r.AllEnded()
		assert.Equal(t, "idle idle", r.NodeStates())
	})
}

func TestStoppedWorkerCannotHangTheStep(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so timeout=" + (cluster.Timeout() / 9).String())
	r.N1.Faults("nvmlInit_v2 -1 hang 0")
	job := r.Login.Start("alice", "srun -w n1 --gres gpu:1 --gpu_cmode=shared echo ran")
	r.Until("the worker is in the driver", func() bool { return r.N1.Calls("nvmlInit") == 1 })
	r.Admin(r.N1, "kill -STOP "+r.N1.Workers()[0])
	result := job.Wait()
	assert.Empty(t, result.Out)
	assert.Equal(t, []string{"n1: the worker did not answer in time"}, rig.Messages(result.Err))
}

func TestPromiseHungGPUDelaysNoOtherJobNorItsEpilog(t *testing.T) {
	underBothKeywords(t, func(t *testing.T, r faultRig) {
		r.args("timeout=" + timeout)
		failRestore(t, r.Rig, "hang 0")
		occupant := r.Hold("bob", "b", "salloc -Q -w n1 --gres gpu:1 hold b")
		// With this timeout, a wait for the hung GPU would end with one of these lines.
		r.args("timeout=3600")
		alarms := strings.Count(r.N1.Log(), "cannot restore")
		r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q", shared)
		r.Prints("srun -w n1 --gres gpu:1 $Q", exclusive)
		occupant.Finish()
		r.AllEnded()
		assert.Equal(t, alarms, strings.Count(r.N1.Log(), "cannot restore"))

		r.N1.Faults()
		r.Prints("srun -w n1 --gres gpu:1 $Q", exclusive)
	})
}

func TestLockOfAWorkerStuckBeyondSIGKILLIsNeverBroken(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so timeout=" + timeout)
	r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=shared true")
	defer lockGPU(t, r)()
	agree(t, r, inTheWay)

	assert.Equal(t, []string{"n1: cannot set /dev/nvidia0 to shared: another process has kept the GPU locked for " + timeout},
		r.Refused("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q"))
	occupant := r.Hold("bob", "b", "salloc -Q -w n1 --gres gpu:1 hold b")
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q", shared)
	occupant.Finish()
}

func TestDrainYesDrainsOnlyOverAFailedRestore(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Plugstack("required gpu_cmode.so drain=true")
	r.N1.Faults("nvmlInit_v2 -1 error 9")
	r.Refused("srun -w n1 --gres gpu:1 --gpu_cmode=shared true")
	r.AllEnded()
	require.Equal(t, "idle idle", r.NodeStates())

	r.N1.Faults()
	failRestore(t, r, "error 999")
	r.Until("the node is drained", func() bool { return r.NodeStates() == "drain idle" })
	r.N1.Faults()
	r.Admin(r.N1, "gpu-cmode reset && scontrol update node=n1 state=resume")
}

func TestPromiseTypoInPlugstackHarmsOnlyJobsThatAsk(t *testing.T) {
	underBothKeywords(t, func(t *testing.T, r faultRig) {
		running := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared hold a")
		r.args("defualt=shared")
		const message = `plugstack.conf: bad argument "defualt=shared": use default=, allow=, timeout=, drain=, node_default=, node_allow=, partition_default= or nvidia_path=, without spaces`
		assert.Equal(t, []string{message}, r.Refused("sbatch --gres gpu:1 --gpu_cmode=shared --wrap true"))
		assert.Equal(t, []string{"n1: " + message}, rig.Messages(r.Batch("SLURM_GPU_CMODE=shared sbatch -w n1 --gres gpu:1", "$Q")))
		assert.Equal(t, exclusive, r.Batch("sbatch -w n1 --gres gpu:1", "$Q"))
		assert.Zero(t, running.Finish().Code)

		r.args("Default=EXCLUSIVE\tALLOW=Shared timeout=30s drain=False \r")
		r.Prints("srun --gres gpu:1 --gpu_cmode=shared $Q", shared)
	})
}

func TestPromiseNoTimeoutOutlastsSlurmsLimits(t *testing.T) {
	limit := fmt.Sprint(4 * cluster.Slowness())
	r := rig.Own(t, cluster.Options{Conf: []string{"UnkillableStepTimeout=" + limit, "PrologEpilogTimeout=" + limit}})
	r.Plugstack("required gpu_cmode.so timeout=900")
	job := holdScript(t, r, "")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 hang 0")
	r.OK("scancel " + job)
	r.AllEnded()
	assert.Equal(t, "idle idle", r.NodeStates())
	r.N1.Faults()
	r.Admin(r.N1, "gpu-cmode reset")

	// The job-wide claim waits inside slurmstepd.
	r.N1.Faults("nvmlDeviceSetComputeMode 1 hang 0")
	job = r.OK("sbatch --parsable -w n1 --gres gpu:2 --gpu_cmode=shared --wrap true")
	r.Until("the claim hangs", func() bool { return r.N1.Modes() == "SEEE" })
	r.OK("scancel " + job)
	r.AllEnded()
	assert.Equal(t, "idle idle", r.NodeStates())
	repairDriver(r)
}

func TestPromiseJobWideFailureNeitherDrainsNorRequeues(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Plugstack("required gpu_cmode.so timeout=" + timeout)
	for _, fault := range []string{"nvmlInit_v2 -1 error 9", "nvmlDeviceSetComputeMode 1 hang 0"} {
		r.N2.Faults(fault)
		out := r.Batch("sbatch -N2 --gres gpu:2 --gpu_cmode=shared", "srun --gres none true; echo ran$SLURM_RESTART_COUNT")
		assert.Equal(t, "ran", out)
	}
	assert.Contains(t, r.N2.Log(), "gets no job-wide mode: cannot set /dev/nvidia0 to shared: no NVIDIA driver: nvmlInit: Driver Not Loaded")
	assert.Contains(t, r.N2.Log(), "gets no job-wide mode: cannot set /dev/nvidia1 to shared: the driver did not answer")

	r.N2.Faults()
	r.Plugstack("required gpu_cmode.so allow=shared")
	result := r.Try("SLURM_GPU_CMODE=prohibited salloc -N2 --gres gpu:1 env -u SLURM_GPU_CMODE sh -c 'srun $Q; srun --gpu_cmode=shared $Q'")
	assert.Equal(t, lines(shared, shared), result.Out)
	assert.Contains(t, result.Err, `n2: this site does not allow mode "prohibited"`)
	repairDriver(r)
}

func TestPromiseSilentControllerChangesNothingAndDrainsNoNode(t *testing.T) {
	options := twoTypes("contain", true)
	options.Plugin = "timeout=" + timeout
	r := rig.Own(t, options)
	watchQuestions(r, r.N1, silence)
	job := allocate(r, "-w n1 --gres gpu:a:1 --gpu_cmode=shared")
	r.Until("the extern step has given up", func() bool { return strings.Contains(r.N1.Log(), "gets no job-wide mode") })
	assert.Contains(t, r.N1.Log(), "Slurm does not say which GPUs are the job's (squeue did not answer in time)")
	assert.Empty(t, r.N1.Changes())
	r.Prints("srun --jobid "+job+" cuda-modes", "modes shared")
	r.OK("scancel " + job)
}
