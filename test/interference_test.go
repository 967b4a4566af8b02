package test

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseStepGetsItsModeAfterSomethingElseChangedIt(t *testing.T) {
	r := rig.Usual(t)
	job := r.OK(`sbatch --parsable -o out -w n1 --gres gpu:1 --gpu_cmode=shared --wrap '
		hold a; srun $Q; srun bash -c "hold b"; srun $Q'`)
	r.Reached("a")
	r.Admin(r.N1, "nvidia-smi -c 3")
	r.Continue("a")
	r.Reached("b")
	r.Admin(r.N1, "nvidia-smi -c 3")
	r.Continue("b")
	r.Ended(job)
	assert.Equal(t, lines(shared, shared), r.Read("out"))
}

func TestResetGivesAScriptItsModeAfterAFailedRestore(t *testing.T) {
	r := rig.Usual(t)
	r.OK("sbatch -w n1 --gres gpu:1 --gpu_cmode=shared --wrap 'srun --gpu_cmode=prohibited hold a; hold b'")
	r.Reached("a")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 error 999")
	r.Continue("a")
	r.Reached("b")
	r.N1.Faults()
	assert.Contains(t, r.N1.Root("gpu-cmode check").Err, "/dev/nvidia0 is prohibited, but should be shared")
	r.Admin(r.N1, "gpu-cmode reset")
	assert.Equal(t, "SEEE", r.N1.Modes())
	r.Continue("b")
}

func TestPromiseRestoreNeedsNoRoomInRun(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	fill := func() { r.Admin(r.N1, "! cat /dev/zero >/run/full") }
	for name, killWorker := range map[string]bool{"b": false, "c": true} {
		job := r.Hold("alice", name, "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold "+name)
		fill()
		if killWorker {
			kill(r, r.N1.Workers()...)
		}
		assert.Empty(t, rig.Messages(job.Finish().Err))
		assert.Equal(t, "EEEE", r.N1.Modes())
		r.Admin(r.N1, "rm /run/full")
	}
	for _, mend := range []func(){
		func() { r.OK("srun -w n1 --gres gpu:1 true"); r.AllEnded() },
		func() { r.Admin(r.N1, "gpu-cmode reset") },
	} {
		failRestore(t, r, "error 999")
		r.N1.Faults()
		fill()
		mend()
		assert.Equal(t, "EEEE", r.N1.Modes())
		r.Admin(r.N1, "rm /run/full a.up a.go")
	}
}

func TestResetGivesTheDefaultBackAfterRootHasRemovedTheRecords(t *testing.T) {
	r := rig.Own(t, noContain)
	for _, harm := range []string{"rm -r gpu_cmode", "rm gpu_cmode/gpu0", "echo '{' >gpu_cmode/gpu0", "chmod 777 gpu_cmode"} {
		job := r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=shared --wrap 'srun --gpu_cmode=prohibited hold a'")
		r.Reached("a")
		r.Admin(r.N1, "cd /run; "+harm)
		r.Continue("a")
		r.Ended(job)
		assert.Contains(t, r.OK("scontrol show job "+job), "JobState=COMPLETED", harm)
		assert.Contains(t, r.N1.Root("gpu-cmode check").Err, "run gpu-cmode reset", harm)
		r.Admin(r.N1, "rm -rf /run/gpu_cmode a.{up,go}; gpu-cmode reset")
		assert.Equal(t, "EEEE", r.N1.Modes(), harm)
	}
}

func TestJobWideModeWhoseRecordsAreRemovedStaysUntilAReset(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.OK("sbatch --parsable -N2 --gres gpu:1 --gpu_cmode=shared --wrap 'hold a'")
	r.Reached("a")
	modesBecome(r, "SEEE", "SEEE")
	r.Until("the claim is done", func() bool { return r.N2.Workers() == nil })
	r.Admin(r.N2, "rm -r /run/gpu_cmode")
	r.Continue("a")
	r.Ended(job)
	assert.Equal(t, "SEEE", r.N2.Modes())
	assert.Contains(t, r.Admin(r.N2, "gpu-cmode reset"), "shared -> exclusive")
}

func TestPromiseOnlyTheLostGPUFails(t *testing.T) {
	r := rig.Own(t, cluster.Options{Devices: []int{2, 3, 0, 1}, Unfenced: true})
	for name, killWorker := range map[string]bool{"a": false, "b": true} {
		job := r.Hold("alice", name, "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold "+name)
		if killWorker {
			kill(r, r.N1.Workers()...)
		}
		r.N1.Faults("* 1 error 15")
		lookups := r.N1.Calls("nvmlDeviceGetHandle")
		assert.Empty(t, rig.Messages(job.Finish().Err))
		assert.Equal(t, "EEEE", r.N1.Modes())
		assert.Equal(t, lookups+1, r.N1.Calls("nvmlDeviceGetHandle"), "the restore asks for no other GPU")
	}
	assert.Len(t, r.Refused("srun -w n1 --gres gpu:4 --gpu_cmode=shared true"), 1)
	r.N1.SetModes("SEES")
	for _, command := range []string{"status", "reset"} {
		result := r.N1.Root("gpu-cmode " + command)
		assert.Equal(t, []string{"GPU at index 3: nvmlDeviceGetHandleByIndex: GPU is lost"}, rig.Messages(result.Err))
		assert.Contains(t, result.Out, "GPU-n1-3")
	}
}

func TestLostGPUFailsOnlyTheTaskThatHasIt(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so timeout=" + timeout)
	for _, fault := range []string{"* 1 error 15", "* 1 hang 0", "nvmlDeviceSetComputeMode 1 hang 0"} {
		r.N1.Faults(fault)
		result := r.Try("srun -w n1 -n3 --gpus-per-task=1 --gpu_cmode=shared $Q")
		assert.Equal(t, lines(shared, shared), result.Out, fault)
		assert.Len(t, rig.Messages(result.Err), 1, result.Err)
		assert.Equal(t, "EEEE", r.N1.Modes())
	}
	repairDriver(r)
}

func TestPromiseGPUIsBackWhenACancelledStepsSrunReturns(t *testing.T) {
	forEach(t, "linuxproc cgroup", func(t *testing.T, r *rig.Rig) {
		job := r.Hold("alice", "job", "salloc -w n1 --gres gpu:1 hold job")
		for number := range 2 {
			name := fmt.Sprint("s", number)
			step := r.Hold("alice", name, "srun --jobid "+job.Job+" --gres gpu:1 --gpu_cmode=prohibited hold "+name)
			sets := r.N1.Calls("nvmlDeviceSetComputeMode")
			if number == 1 { // the cancel comes in the middle of the restore
				r.N1.Faults("nvmlDeviceSetComputeMode 0 hang 0")
				r.Continue(name)
				r.Until("the restore hangs", func() bool { return r.N1.Calls("nvmlDeviceSetComputeMode") > sets })
			}
			r.OK(fmt.Sprint("scancel ", job.Job, ".", number))
			time.Sleep(time.Duration(cluster.Slowness()) * 300 * time.Millisecond) // for the signal to arrive
			r.N1.Faults("nvmlInit_v2 -1 sleep 700")                                // so that a restore after srun's return would show
			step.Finish()
			assert.Equal(t, "EEEE", r.N1.Modes())
		}
		job.Finish()
	})
}

func TestPromiseNextJobStartsOnAMendedGPU(t *testing.T) {
	forEachFencing(t, cluster.Options{Devices: []int{0, 1, 2, 3}}, func(t *testing.T, r *rig.Rig) {
		for _, next := range []func() string{
			func() string { return r.OK("srun -w n1 --gres gpu:1 $Q") },
			func() string { return r.Batch("sbatch -w n1 --gres gpu:1", "$Q") },
		} {
			failRestore(t, r, "error 999")
			r.N1.Faults()
			assert.NotContains(t, next(), prohibited)
			r.AllEnded()
			r.OK("rm a.up a.go")
		}
		failRestore(t, r, "error 999")
		occupant := r.Hold("bob", "b", "salloc -Q -w n1 --gres gpu:1 hold b")
		calls := r.N1.Calls("")
		other := r.Hold("bob", "c", "srun -w n1 --gres gpu:1 hold c")
		assert.Equal(t, calls, r.N1.Calls(""), "a job on another GPU waits for nothing")
		r.N1.Faults()
		assert.Equal(t, cluster.Result{}, occupant.Finish())
		other.Finish()
		repairDriver(r)
	})
}

func TestPromiseGPUThatAwaitsRepairDoesNotTouchAStepWithoutOne(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	failRestore(t, r, "error 999")
	spyOn(r, r.N1)
	r.OK("SLURM_JOB_GPUS=0 srun -w n1 true")
	assert.Empty(t, r.Batch("SLURM_STEP_GPUS=0 sbatch -w n1", "env -u SLURM_STEP_GPUS srun true"))
	r.AllEnded()
	assert.Equal(t, []string{"epilog", "epilog"}, r.N1.WorkerVerbs())
	r.N1.Faults()
	r.Admin(r.N1, "gpu-cmode reset")
}

func TestAllocationStartsOnAMendedGPU(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	failRestore(t, r, "error 999")
	r.N1.Faults()
	job := r.Hold("bob", "b", "salloc -w n1 --gres gpu:1 hold b")
	modesBecome(r, "EEEE", "EEEE")
	job.Finish()
}

// lockGPU takes the lock of n1's /dev/nvidia0, as a worker that is slow or stuck would.
func lockGPU(t *testing.T, r *rig.Rig) (unlock func()) {
	lock, err := os.Open(r.N1.Path("/run/gpu_cmode/gpu0.lock"))
	require.NoError(t, err)
	require.NoError(t, syscall.Flock(int(lock.Fd()), syscall.LOCK_EX))
	return func() { assert.NoError(t, lock.Close()) }
}

func TestEpilogWaitsForItsOwnGPUs(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	spyOn(r, r.N1)
	job := r.Hold("alice", "a", "salloc -w n1 --gres gpu:1 bash -c 'srun --gpu_cmode=prohibited hold a; hold b'")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 error 999")
	r.Continue("a")
	r.Reached("b")
	r.N1.Faults()
	unlock := lockGPU(t, r)
	r.Continue("b")
	job.Finish()
	r.Until("the epilog runs", func() bool { return strings.Contains(lines(r.N1.WorkerVerbs()...), "epilog") })
	time.Sleep(time.Duration(cluster.Slowness()) * 300 * time.Millisecond)
	unlock()
	r.AllEnded()
	assert.Equal(t, "EEEE", r.N1.Modes())
}

func TestEpilogBesideAnOrdinaryReleaseRaisesNoAlarm(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	spyOn(r, r.N1)
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold a")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 hang 0")
	r.Continue("a")
	r.Until("the restore is under way", func() bool { return r.N1.Calls("nvmlDeviceSetComputeMode") == 2 })
	r.Ended(r.OK("srun -w n1 --gres gpu:1 printenv SLURM_JOB_ID"))
	r.N1.Faults()
	job.Finish()
	assert.NotContains(t, r.N1.Log(), "cannot restore")
	assert.Equal(t, []string{"prolog", "step"}, r.N1.WorkerVerbs())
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
