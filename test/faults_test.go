package test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// faultRig is a cluster whose plugin is listed as required or as optional.
type faultRig struct {
	*rig.Rig
	t       *testing.T
	keyword string
}

func (r faultRig) args(args string) { r.Plugstack(r.keyword + " gpu_cmode.so " + args) }

func underBothKeywords(t *testing.T, test func(t *testing.T, r faultRig)) {
	t.Parallel()
	for _, keyword := range []string{"required", "optional"} {
		t.Run(keyword, func(t *testing.T) {
			r := faultRig{rig.Usual(t), t, keyword}
			r.args("")
			test(t, r)
		})
	}
}

// allFail checks that no task of a step, and no batch script, runs, and that each says why.
func (r faultRig) allFail(message string) {
	r.t.Helper()
	assert.Equal(r.t, slices.Repeat([]string{message}, 3), r.Refused("srun -w n1 -n3 --gres gpu:2 --gpu_cmode=shared echo ran"))
	assert.Equal(r.t, "EEEE", r.N1.Modes())
	out := r.Batch("sbatch -w n1 --gres gpu:2 --gpu_cmode=shared", "echo ran")
	assert.Equal(r.t, []string{message}, rig.Messages(out))
	assert.NotContains(r.t, out, "ran")
	r.Prints("srun -w n1 --gres gpu:2 echo ran", "ran")
}

func TestPromiseBrokenDriverLibraryFailsOnlyTheJobThatAsked(t *testing.T) {
	underBothKeywords(t, func(_ *testing.T, r faultRig) {
		defer r.Admin(r.N1, "cp /kit/libnvidia-ml.so.1 /usr/lib")
		r.Admin(r.N1, "rm /usr/lib/libnvidia-ml.so.1")
		r.allFail("n1: cannot set /dev/nvidia0 to shared: no NVIDIA driver: " +
			"libnvidia-ml.so.1: cannot open shared object file: No such file or directory; " +
			"if it is installed elsewhere, give its directory as nvidia_path= in plugstack.conf")
		r.Admin(r.N1, "cp /kit/incomplete.so /usr/lib/libnvidia-ml.so.1")
		r.allFail("n1: cannot set /dev/nvidia0 to shared: libnvidia-ml.so.1 lacks nvmlDeviceSetComputeMode: update the NVIDIA driver")
	})
}

func TestPromiseErrorOnSecondGPUPutsTheFirstBack(t *testing.T) {
	underBothKeywords(t, func(t *testing.T, r faultRig) {
		r.N1.Faults("nvmlDeviceSetComputeMode 1 error 15")
		r.allFail("n1: cannot set /dev/nvidia1 to shared: nvmlDeviceSetComputeMode: GPU is lost")
		r.AllEnded()
		assert.Equal(t, 9+2, r.N1.Calls("nvmlDeviceSetComputeMode"),
			"the step, the job-wide claim and the script: each sets, fails once and puts back; and each job's epilog tries the second GPU")
		repairDriver(r.Rig)
	})
}

// repairDriver takes the driver's faults away. A node remembers that a GPU has refused a change, until a reset finds that it works.
func repairDriver(r *rig.Rig) {
	r.AllEnded()
	for _, node := range r.Nodes() {
		node.Faults()
		r.Admin(node, "gpu-cmode reset")
	}
}

func TestPromiseHungDriverFailsTheJobAtTheDeadline(t *testing.T) {
	underBothKeywords(t, func(_ *testing.T, r faultRig) {
		r.args("timeout=" + timeout)
		r.N1.Faults("nvmlDeviceSetComputeMode 1 hang 0")
		r.allFail("n1: cannot set /dev/nvidia1 to shared: the driver did not answer within " + timeout)
		repairDriver(r.Rig)
	})
}

// timeout is short, but ample for a driver that answers.
var timeout = (cluster.Patience() / 30).String()

func TestStoppedWorkerCannotHangTheStep(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so timeout=" + (cluster.Patience() / 9).String())
	r.N1.Faults("nvmlInit_v2 -1 hang 0")
	job := r.Login.Start("alice", "srun -w n1 --gres gpu:1 --gpu_cmode=shared echo ran")
	r.Until("the worker is in the driver", func() bool { return r.N1.Calls("nvmlInit") == 1 })
	r.Admin(r.N1, "kill -STOP "+r.N1.Workers()[0])
	result := job.Wait()
	assert.Empty(t, result.Out)
	assert.Equal(t, []string{"n1: the worker did not answer in time"}, rig.Messages(result.Err))
}

// failRestore ends a job whose GPU 0 then stays prohibited, and returns the job's id.
func failRestore(t *testing.T, r *rig.Rig, fault string) string {
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:2 --gpu_cmode=prohibited hold a")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 " + fault)
	result := job.Finish()
	require.Zero(t, result.Code)
	require.Contains(t, result.Err, "gpu_cmode: n1: cannot restore /dev/nvidia0 to exclusive: ")
	r.Ended(job.Job)
	require.Equal(t, "PEEE", r.N1.Modes())
	return job.Job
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
