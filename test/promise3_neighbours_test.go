package test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// These tests show that a job is affected only by its own GPUs.

// leaveShared ends a job whose restore fails, so that n1's first GPU stays shared. The driver still refuses changes afterwards.
func leaveShared(r *rig.Rig) {
	job := r.Hold("alice", "first", "srun -w n1 --gres gpu:1 --gpu_cmode=shared hold first")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 error 999")
	job.Finish()
	r.AllEnded()
}

func TestPromiseNeighboursEpilogMakesNoGPUStricter(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		leaveShared(r)
		job := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 bash -c 'cuda-modes; hold a; cuda-modes'")
		r.N1.Faults()
		for _, neighbour := range []string{"", "--gres gpu:1 --gpu_cmode=prohibited"} {
			r.Ended(r.OK("srun -w n1 " + neighbour + " printenv SLURM_JOB_ID"))
		}
		r.Plugstack("required gpu_cmode.so default=exclusive drain=yes")
		r.Ended(r.OK("srun -w n1 printenv SLURM_JOB_ID"))
		assert.Equal(t, lines("modes shared", "modes shared"), job.Finish().Out)
		r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
	})
}

func TestPromiseRequeuedJobLeavesItsOldGPUToTheJobThatHasItNow(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	first := r.OK("sbatch --parsable --requeue -w n1 --gres gpu:1 --gpu_cmode=shared --wrap '[ $SLURM_RESTART_COUNT ] || hold first'")
	r.Reached("first")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 error 999")
	var next *rig.Held
	requeue(r, first, func() {
		next = r.Hold("bob", "a", "srun -w n1 --gres gpu:1 bash -c 'hold a; cuda-modes'")
		r.N1.Faults()
	})
	r.Ended(first)
	assert.Equal(t, "modes shared", next.Finish().Out)
	repairDriver(r)
}

func TestPromisePendingResetMakesNoSharedGPUStricterUnderANewJob(t *testing.T) {
	r := rig.Own(t, cluster.Options{Gres: "gpu:no_consume:4", NoDeviceCgroup: true})
	r.N1.SetModes("SSSS")
	old := allocate(r, "-w n1 --gres gpu:1")
	const advice = "since jobs can share it: to make it exclusive, run gpu-cmode reset when the node is idle"
	assert.Contains(t, r.Admin(r.N1, "gpu-cmode reset"), advice)
	assert.Contains(t, r.N1.Root("gpu-cmode check").Err, "warning: /dev/nvidia0 stays shared, "+advice)
	job := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 bash -c 'hold a; $Q | uniq'")
	r.OK("scancel " + old)
	r.Ended(old)
	assert.Equal(t, shared, job.Finish().Out)
	r.AllEnded()
	r.Admin(r.N1, "touch /run/gpu_cmode/keep99; gpu-cmode reset")
}

func TestPromiseGPUThatRefusesChangesIsNoticedAfterOneJob(t *testing.T) {
	t.Parallel()
	const refuses, job = "nvmlDeviceSetComputeMode 0 error 999", "srun -w n1 --gres gpu:1 --gpu_cmode=shared true"
	for name, c := range map[string]struct {
		fault, args, health, states string
		isFault                     bool
	}{
		"nothing drains":    {refuses, "", "true", "idle idle", true},
		"drain=yes":         {refuses, "drain=yes", "true", "drain idle", true},
		"the health script": {refuses, "", "SLURMD_NODENAME=n1 /kit/gpu-cmode-health", "drain idle", true},
		"a change hangs":    {"nvmlDeviceSetComputeMode 0 hang 0", "drain=yes timeout=" + timeout, "true", "drain idle", true},
		"not supported":     {"nvmlDeviceSetComputeMode 0 error 3", "drain=yes", "true", "idle idle", false},
		"no permission":     {"nvmlDeviceSetComputeMode 0 error 4", "drain=yes", "true", "idle idle", false},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, cluster.Options{Plugin: c.args})
			r.N1.Faults(c.fault)
			assert.Len(t, r.Refused(job), 1)
			r.AllEnded()
			check := r.N1.Root("gpu-cmode check --node-only")
			assert.Equal(t, c.isFault, check.Code == 1, check)
			assert.Equal(t, c.isFault, strings.Contains(check.Err, "/dev/nvidia0: the driver did not accept the last change"), check)
			r.Admin(r.N1, c.health)
			require.Equal(t, c.states, r.NodeStates())
			if c.states == "idle idle" {
				r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
			}

			repairDriver(r)
			r.N1.Root("scontrol update node=n1 state=resume") // this fails for a node that is not drained
			assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode check"))
		})
	}
}

func TestPromiseModeThatAnotherPluginOwnsIsNotRestored(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{Plugin: "default=previous", Conf: noContain.Conf}, func(t *testing.T, r *rig.Rig) {
		// Root plays the Lua plugin: it has set the script's mode, and restores it before our step has ended.
		r.N1.SetModes("SEEE")
		job := r.Hold("alice", "a", "_SLURM_SPANK_OPTION_lua_gpu_cmode=shared srun -w n1 --gres gpu:1 hold a")
		r.N1.SetModes("EEEE")
		r.OK("scancel " + job.Job)
		job.Finish()
		r.AllEnded()
		assert.Empty(t, r.N1.Changes())
	})
}

func TestPromiseStepWhoseWorkerHasEndedKeepsItsModeAndIsPutBack(t *testing.T) {
	r := rig.Own(t, slurmsDefaults)
	job := allocate(r, "-w n1 --gres gpu:1")
	srun := "srun --overlap --jobid " + job
	hold := func(name string) *rig.Held {
		step := r.Hold("alice", name, srun+" --gpu_cmode=shared hold "+name)
		r.Until("the worker has ended", func() bool { return r.N1.Workers() == nil })
		assert.Contains(t, lines(r.Refused(srun+" --gpu_cmode=prohibited true")...), "holds it in mode shared")
		return step
	}
	step := hold("a")
	r.OK("scancel --signal=KILL " + job + ".0")
	step.Finish()
	assert.Equal(t, "EEEE", r.N1.Modes())

	hold("b")
	kill(r, stepd(r, job+".2"))
	r.OK("scancel " + job)
	r.Ended(job)
	assert.Equal(t, "EEEE", r.N1.Modes())
	r.Continue("b")
}
