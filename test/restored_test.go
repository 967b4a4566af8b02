package test

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseGPUIsBackWhenSrunReturns(t *testing.T) {
	r := rig.Usual(t)
	r.N1.Faults("nvmlInit_v2 -1 sleep 500")
	for _, program := range []string{"true", "false", "/no/such/program", `bash -c 'kill -9 $$'`} {
		r.Try("srun -w n1 -n2 --gres gpu:2 --gpu_cmode=prohibited " + program)
		assert.Equal(t, "EEEE", r.N1.Modes(), program)
	}
	assert.Equal(t, 16, r.N1.Calls("nvmlDeviceSetComputeMode"))
}

func forEachProctrack(t *testing.T, test func(t *testing.T, r *rig.Rig)) {
	t.Parallel()
	t.Run("linuxproc", func(t *testing.T) { test(t, rig.Own(t, linuxproc)) })
	t.Run("cgroup", func(t *testing.T) { test(t, rig.Usual(t)) })
}

// holdScript starts a batch job that holds GPU 0 shared, with an inner step that holds it prohibited.
func holdScript(t *testing.T, r *rig.Rig, options string) (job string) {
	job = r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=shared " + options + " --wrap 'srun --gpu_cmode=prohibited hold a'")
	r.Reached("a")
	require.Regexp(t, "^PE+$", r.N1.Modes())
	return job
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

// requeue ends a job's run, calls between, and lets the job run again.
func requeue(r *rig.Rig, job string, between func()) {
	r.OK("scontrol requeuehold " + job)
	r.Until("the job is pending", func() bool { return r.Run("squeue -ho %t").Out == "PD" })
	between()
	time.Sleep(2 * time.Second) // Slurm rejects a credential from the second of its revocation
	r.Admin(r.Login, "scontrol update job="+job+" StartTime=now && scontrol release "+job)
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

func TestPromiseEpilogMendsAfterSlurmstepdAndItsWorkerAreKilled(t *testing.T) {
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

func TestPluginCanBeReplacedUnderARunningStep(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared bash -c 'hold a; $Q'")
	// The new file differs, and the old one is gone from the disk.
	r.Admin(r.N1, `cd /usr/lib/*/slurm-wlm && (cat gpu_cmode.so; echo newer) >new && mv new gpu_cmode.so`)
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited $Q", prohibited)
	assert.Equal(t, cluster.Result{Out: shared}, job.Finish())
	assert.Equal(t, "EEEE", r.N1.Modes())
}
