package test

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseKilledSlurmstepdsGPUsGoBackWhileTheJobRuns(t *testing.T) {
	forEach(t, "linuxproc cgroup contain_spank RunInJob", func(t *testing.T, r *rig.Rig) {
		syslog, err := net.ListenPacket("unixgram", r.N1.Path("/dev/log"))
		require.NoError(t, err)
		job := r.OK("sbatch --parsable -w n1 --gres gpu:2 --gpu_cmode=shared --wrap 'srun --gres gpu:1 --gpu_cmode=prohibited hold a & hold b; kill -9 $!'")
		r.Reached("a")
		require.Equal(t, "PSEE", r.N1.Modes())
		kill(r, stepd(r, job+".0"))
		r.Until("the script has its mode again", func() bool { return r.N1.Modes() == "SSEE" })
		assert.Equal(t, "R", r.OK("squeue -ho %t"))

		require.NoError(t, syslog.SetDeadline(time.Now().Add(cluster.Timeout())))
		for line := make([]byte, 1000); !strings.Contains(string(line), "gpu_cmode: end of job "+job+" step 0 (alice): GPU-n1-0"); {
			_, _, err := syslog.ReadFrom(line)
			require.NoError(t, err)
		}
		require.NoError(t, syslog.Close())
		r.Continue("a")
		r.Continue("b")
	})
}

func TestPromiseKilledWorkerEndsNoClaim(t *testing.T) {
	forEach(t, "linuxproc cgroup contain_spank", func(t *testing.T, r *rig.Rig) {
		job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared bash -c 'hold a; $Q'")
		kill(r, r.N1.Workers()...)
		r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited true")
		agree(t, r, healthy)
		assert.Empty(t, r.Admin(r.N1, "gpu-cmode reset"))
		assert.Equal(t, cluster.Result{Out: shared}, job.Finish())
		assert.Equal(t, "EEEE", r.N1.Modes())

		// With this timeout, a task that waited for its deadline would outlast the test.
		r.Plugstack("required gpu_cmode.so timeout=3600")
		r.N1.Faults("nvmlInit_v2 -1 hang 0")
		starts := r.N1.Calls("nvmlInit")
		step := r.Login.Start("alice", "srun -w n1 -n3 --gres gpu:1 --gpu_cmode=shared echo ran")
		r.Until("the worker is in the driver", func() bool { return r.N1.Calls("nvmlInit") > starts })
		kill(r, r.N1.Workers()...)
		result := step.Wait()
		assert.Empty(t, result.Out)
		assert.Contains(t, rig.Messages(result.Err), "n1: the worker died")
	})
}

func TestPromiseWorkerIsOutOfTheTasksReach(t *testing.T) {
	forEach(t, "cgroup contain_spank", func(t *testing.T, r *rig.Rig) {
		const files = "ls -l /proc/$$/fd | grep -cE \"socket|gpu_cmode\""
		job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared bash -c 'echo $$ >task; "+files+"; hold a; :'")
		require.Len(t, r.N1.Workers(), 1)
		worker, task := "/proc/"+r.N1.Workers()[0], "/proc/"+r.Read("task")
		assert.Contains(t, r.Admin(r.N1, "cat "+task+"/cgroup"), "/task_0")
		assert.NotContains(t, r.Admin(r.N1, "cat "+worker+"/cgroup"), "/task_")
		assert.NotContains(t, r.Admin(r.N1, "cat "+worker+"/status"), "PPid:\t"+r.Read("task")+"\n")
		assert.Equal(t, "0", job.Finish().Out)
		assert.Empty(t, r.N1.Workers())
	})
}

func TestWorkerKeepsOpenOnlyItsJobsGPUs(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		job := r.Hold("alice", "a", "srun -w n1 --gres gpu:2 --gpu_cmode=shared hold a")
		if r.Options.NoDeviceCgroup {
			r.Until("no GPU is open", func() bool { return r.N1.OpenGPUs() == nil })
		} else {
			assert.Equal(t, []int{0, 1}, r.N1.OpenGPUs())
		}
		job.Finish()
		assert.Equal(t, "EEEE", r.N1.Modes())
	})
}

func TestStepWithNothingToRestoreKeepsNoWorker(t *testing.T) {
	r := rig.Usual(t)
	job := r.Hold("alice", "a", "srun -w n1 --gpu_cmode=shared hold a")
	r.Until("the worker has gone", func() bool { return r.N1.Workers() == nil })
	assert.Equal(t, cluster.Result{}, job.Finish())
}

func TestTaskThatDiesBeforeItAsksHoldsUpNoOther(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required /kit/picky.so task_init_privileged:1:die\nrequired gpu_cmode.so")
	assert.Equal(t, lines(shared, shared), r.Try("srun -w n1 -n3 --gres gpu:1 --gpu_cmode=shared $Q").Out)
}

// On cgroup v1 the worker is in its step's device cgroup, which Slurm cannot remove before the worker has gone.
// A cgroup that stays keeps its rules, and would deny a requeued job its new GPU.
func TestPromiseWorkerIsGoneBeforeSlurmRemovesTheStepsCgroups(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.OK(fmt.Sprintf(`for job in 1 2 3 4; do
		sbatch -w n1 --gres gpu:1 --gpu_cmode=shared --wrap 'for step in $(seq %d); do srun true; done'
	done`, 30/cluster.Slowness()))
	r.AllEnded()
	r.Until("Slurm has removed every step's cgroups", func() bool { return len(r.N1.Cgroups("step_")) == 0 })
}
