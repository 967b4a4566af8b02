package test

import (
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

// repair plays an administrator who, after a failed restore, reloads the driver with other cards.
func repair(t *testing.T, r *rig.Rig, edit string) {
	failRestore(t, r, "error 999")
	r.OK("rm a.up a.go")
	r.N1.Faults()
	r.N1.SetModes("EEEE")
	r.Admin(r.N1, "sed -i '"+edit+"' /driver/gpus")
}

func TestPromiseRecordOfAnotherCardSteersNoChange(t *testing.T) {
	const swap, replace, mig = "1s/n1-0/n1-1/; 2s/n1-1/n1-0/", "1s/n1-0/n1-new/", "1s/0 1$/1 1/"
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		for _, c := range []struct{ edit, gpus, modes string }{{swap, "2", "PPEE"}, {swap, "1", "PEEE"}, {replace, "1", "PEEE"}} {
			repair(t, r, c.edit)
			job := r.Hold("alice", "b", "srun -w n1 --gres gpu:"+c.gpus+" --gpu_cmode=prohibited hold b; rm b.up b.go")
			assert.Equal(t, c.modes, r.N1.Modes(), c)
			assert.Empty(t, rig.Messages(job.Finish().Err))
			r.AllEnded()
			r.N1.ResetDriver()
		}
		for _, edit := range []string{replace, mig} {
			repair(t, r, edit)
			assert.Contains(t, r.Admin(r.N1, "gpu-cmode reset"), "/dev/nvidia0: dropping the record of GPU-n1-0")
			assert.Empty(t, r.N1.Traces())
			r.N1.ResetDriver()
		}
		if !r.Options.NoDeviceCgroup {
			repair(t, r, replace)
			agree(t, r, healthy)
		}
	})
}

func TestPromiseFailedRestoreIsRetriedByItsEpilogAndTheGPUsNextJob(t *testing.T) {
	underBothKeywords(t, func(t *testing.T, r faultRig) {
		logged := func() int {
			return strings.Count(r.N1.Log(), "gpu_cmode: n1: cannot restore /dev/nvidia0 to exclusive: nvmlDeviceSetComputeMode: Unknown Error")
		}
		before := logged()
		failRestore(t, r.Rig, "error 999")
		r.OK("srun -w n1 true")
		r.AllEnded()
		assert.Equal(t, before+2, logged(), "the release and its epilog, but not the next epilog")
		assert.Equal(t, "idle idle", r.NodeStates())
		agree(t, r.Rig, inTheWay)

		r.N1.Faults()
		r.OK("srun -w n1 --gres gpu:1 true")
		agree(t, r.Rig, healthy)
		assert.Equal(t, "EEEE", r.N1.Modes())
	})
}

func TestUnreadableRecordNamesTheFileAndTheWayOut(t *testing.T) {
	underBothKeywords(t, func(t *testing.T, r faultRig) {
		r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=shared true")
		for damage, cause := range map[string]string{
			`echo '{"version":1,"uuid":"GP' >gpu0`: "it is damaged",
			`mkfifo gpu0`:                          "it is damaged",
			`echo '{"version":2}' >gpu0`:           "it was written by a newer gpu_cmode",
		} {
			r.AllEnded()
			r.Admin(r.N1, "cd /run/gpu_cmode; "+damage)
			assert.Equal(t, []string{"n1: cannot set /dev/nvidia0 to shared: cannot read /run/gpu_cmode/gpu0: " + cause +
				"; once no job uses the GPU, remove the file and run gpu-cmode reset"},
				r.Refused("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q"))
			r.Prints("srun -w n1 --gres gpu:1 $Q", exclusive)
			agree(t, r.Rig, inTheWay)
			r.Admin(r.N1, "rm /run/gpu_cmode/gpu0 && gpu-cmode reset")
		}
		r.Admin(r.N1, `echo '{"vers' >/run/gpu_cmode/gpu0.new`)
		r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q", shared)
	})
}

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
	for _, repair := range []func(){
		func() { r.OK("srun -w n1 --gres gpu:1 true"); r.AllEnded() },
		func() { r.Admin(r.N1, "gpu-cmode reset") },
	} {
		failRestore(t, r, "error 999")
		r.N1.Faults()
		fill()
		repair()
		assert.Equal(t, "EEEE", r.N1.Modes())
		r.Admin(r.N1, "rm /run/full a.up a.go")
	}
}

func TestPromiseNextJobStartsOnARepairedGPU(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{Devices: []int{0, 1, 2, 3}}, func(t *testing.T, r *rig.Rig) {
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

func TestAllocationStartsOnARepairedGPU(t *testing.T) {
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

func TestPromiseGPUThatIsLeftTooStrictTakesNoJobInSilence(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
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
