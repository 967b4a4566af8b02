package test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestGPUReturnsToTheSiteDefault(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so default=shared")
	r.Prints("srun --gres gpu:2 --gpu_cmode=prohibited $Q", prohibited, prohibited)
	assert.Equal(t, "SSEE", r.N1.Modes())
	r.N1.SetModes("EEEE")
}

func TestPromiseWithNoDefaultEachGPUGetsItsOwnModeBack(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so")
	r.N1.SetModes("SPEP")
	out := r.Batch("sbatch --gres gpu:3 --gpu_cmode=exclusive", "srun --gpu_cmode=shared $Q")
	assert.Equal(t, lines(shared, shared, shared), out)
	assert.Equal(t, "SPEP", r.N1.Modes())
	r.N1.SetModes("EEEE")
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

func TestPromiseGPUIsBackWhenSrunReturns(t *testing.T) {
	r := rig.Usual(t)
	r.N1.Faults("nvmlInit_v2 -1 sleep 500")
	for _, program := range []string{"true", "false", "/no/such/program", `bash -c 'kill -9 $$'`} {
		r.Try("srun -w n1 -n2 --gres gpu:2 --gpu_cmode=prohibited " + program)
		assert.Equal(t, "EEEE", r.N1.Modes(), program)
	}
	assert.Equal(t, 16, r.N1.Calls("nvmlDeviceSetComputeMode"))
}

func TestPromiseCancelledJobRestoresSiteDefault(t *testing.T) {
	forEachProctrack(t, func(t *testing.T, r *rig.Rig) {
		r.OK("scancel " + holdScript(t, r, ""))
		r.AllEnded()
		assert.Equal(t, "EEEE", r.N1.Modes())
	})
}

func TestCancelInTheMiddleOfAChangeRestoresSiteDefault(t *testing.T) {
	forEachProctrack(t, func(t *testing.T, r *rig.Rig) {
		r.N1.Faults("nvmlDeviceSetComputeMode 1 hang 0")
		job := r.Login.Start("alice", "srun -w n1 -n2 --gres gpu:2 --gpu_cmode=prohibited hold never")
		r.Until("the first GPU has changed", func() bool { return r.N1.Modes() == "PEEE" })
		r.OK("scancel --me")
		r.N1.Faults()
		job.Wait()
		r.AllEnded()
		assert.Equal(t, "EEEE", r.N1.Modes())
	})
}

func TestTimeLimitRestoresSiteDefault(t *testing.T) {
	forEachProctrack(t, func(t *testing.T, r *rig.Rig) {
		job := holdScript(t, r, "-t 10")
		// Slurm's shortest limit is a minute, and it looks every 30 s.
		r.Admin(r.Login, "scontrol update job="+job+" EndTime=now+3")
		time.Sleep(3 * time.Second)
		r.AllEnded()
		assert.Contains(t, r.OK("scontrol show job "+job), "JobState=TIMEOUT")
		assert.Equal(t, "EEEE", r.N1.Modes())
	})
}

func TestRequeuedJobIsRestoredAndAsksAgain(t *testing.T) {
	forEachProctrack(t, func(t *testing.T, r *rig.Rig) {
		job := holdScript(t, r, "--requeue")
		requeue(r, job, func() {
			assert.Equal(t, "EEEE", r.N1.Modes())
			require.NoError(t, os.Remove(r.Home("a.up")))
		})
		r.Reached("a")
		assert.Equal(t, "PEEE", r.N1.Modes())
		r.Continue("a")
	})
}

func TestClaimSurvivesARestartOfSlurmd(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared bash -c 'hold a; $Q'")
	require.NoError(t, r.N1.RestartSlurmd())
	r.OK("srun -w n1 true")
	r.Settled()
	assert.Equal(t, shared, job.Finish().Out)
	assert.Equal(t, "EEEE", r.N1.Modes())
}

func TestPromiseEpilogRepairsAfterSlurmstepdAndItsWorkerAreKilled(t *testing.T) {
	forEachProctrack(t, func(t *testing.T, r *rig.Rig) {
		r.OK("sbatch -w n1 --gres gpu:2 --gpu_cmode=prohibited --no-requeue --wrap 'echo $PPID >stepd; exec hold a'")
		job := r.Reached("a")
		require.Equal(t, "PPEE", r.N1.Modes())
		r.Admin(r.N1, "kill -9 "+r.N1.Workers()[0]+" "+r.Read("stepd"))
		r.OK("scancel " + job)
		r.AllEnded()
		assert.Equal(t, "EEEE", r.N1.Modes())
		assert.Contains(t, r.N1.Log(), "gpu_cmode: end of job "+job+" step batch (alice): GPU-n1-1 (/dev/nvidia1): prohibited -> exclusive")
		agree(t, r, healthy)
		r.Continue("a")
		r.Until("the orphan has ended", func() bool { return r.N1.Root("pgrep hold").Code == 1 })
	})
}

func TestKilledWorkerFailsTheTaskAndIsUndone(t *testing.T) {
	r := rig.Usual(t)
	r.N1.Faults("nvmlDeviceSetComputeMode 1 hang 0")
	job := r.Login.Start("alice", "srun -w n1 --gres gpu:2 --gpu_cmode=prohibited echo ran")
	r.Until("the first GPU has changed", func() bool { return r.N1.Modes() == "PEEE" })
	r.Admin(r.N1, "kill -9 "+r.N1.Workers()[0])
	result := job.Wait()
	assert.Empty(t, result.Out)
	assert.Equal(t, []string{"n1: the worker died"}, rig.Messages(result.Err))
	assert.Equal(t, "EEEE", r.N1.Modes())
	repairDriver(r)
}

func TestWorkerKilledInMidRestoreIsMadeUpFor(t *testing.T) {
	r := rig.Usual(t)
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold a")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 hang 0")
	r.Continue("a")
	r.Until("the restore hangs", func() bool { return r.N1.Calls("nvmlDeviceSetComputeMode") == 2 })
	r.Admin(r.N1, "kill -9 "+r.N1.Workers()[0])
	r.N1.Faults()
	assert.Zero(t, job.Finish().Code)
	assert.Equal(t, "EEEE", r.N1.Modes())
}
