package test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseStepOutlastsAControllerThatStallsLongerThanSqueueWaits(t *testing.T) {
	options := slurmsDefaults
	wait := 3 * time.Duration(cluster.Slowness()) * time.Second
	options.Conf = []string{"PrologFlags=", "MessageTimeout=" + strings.TrimSuffix(wait.String(), "s")}
	r := rig.Own(t, options)
	// The controller stalls just as the node asks it. srun has had its own answer by then.
	questions := watchQuestions(r, r.N1, "while [ -e /gate ]; do sleep 0.1; done")
	r.Admin(r.N1, "touch /gate")
	job := r.Login.Start("alice", "srun -w n1 --exclusive --gpu_cmode=shared cuda-modes")
	r.Until("the node asks", func() bool { return questions() > 0 })
	r.Admin(r.Login, "kill -STOP $(cat /run/slurmctld.pid)")
	r.Admin(r.N1, "rm /gate")
	time.Sleep(wait * 14 / 10)
	r.Admin(r.Login, "kill -CONT $(cat /run/slurmctld.pid)")
	assert.Equal(t, "modes shared shared shared shared", job.Wait().Out, job.Wait())
}

// These tests are about the steps that need their job's GPUs: the extern step and, without a device cgroup,
// a step to which Slurm assigned no GPU.

func twoTypes(prologFlags string, noDeviceCgroup bool) cluster.Options {
	return cluster.Options{
		Conf: []string{"PrologFlags=" + prologFlags}, NoDeviceCgroup: noDeviceCgroup, Lookout: true, Gres: "gpu:a:2,gpu:b:2",
		GresConf: "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b File=/dev/nvidia[2-3]",
	}
}

const silence = "exec /bin/sleep 600"

func TestPromiseStepOnALaterNodeNeverGetsTheFirstNodesGPUs(t *testing.T) {
	r := rig.Own(t, slurmsDefaults)
	neighbour := r.Hold("bob", "a", "srun -w n2 --gres gpu:1 hold a")
	const step = "srun -N1 -n1 -w n2 --gres=none $Q"
	want := lines(exclusive, prohibited, exclusive, exclusive)
	assert.Equal(t, want, r.Batch("sbatch -N2 --gres gpu:1 --gpu_cmode=prohibited", step))
	r.Prints("salloc -Q -N2 --gres gpu:1 --gpu_cmode=prohibited "+step, want)
	r.Prints("salloc -Q -N2 --gres gpu:1 "+strings.Replace(step, "$Q", "--gpu_cmode=prohibited $Q", 1), want)
	assert.Equal(t, []int{1}, r.N2.ChangedDevices())
	neighbour.Finish()
}

func TestPromiseNoteFromBeforeARequeueNamesNoGPU(t *testing.T) {
	r := rig.Own(t, slurmsDefaults)
	neighbour := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
	job := r.OK("sbatch --parsable -o out -w n1 --gres gpu:1 --gpu_cmode=prohibited --wrap 'hold b; srun --gres=none $Q'")
	r.Reached("b")
	// As if the node had missed the first run's epilog, and the second run's prolog.
	r.Admin(r.N1, `echo '{"version":1,"mode":"prohibited","gpus":"0"}' >/run/gpu_cmode/job`+job)
	r.Continue("b")
	r.Ended(job)
	assert.Equal(t, lines(exclusive, prohibited, exclusive, exclusive), r.Read("out"))
	assert.Equal(t, []int{1}, r.N1.ChangedDevices())
	neighbour.Finish()
}

func TestPromiseJobGetsItsModeOnEachTypeOfGPU(t *testing.T) {
	t.Parallel()
	const all = "modes shared shared shared shared"
	for _, flags := range []string{"", "Alloc", "contain"} {
		t.Run("no device cgroup,"+flags, func(t *testing.T) {
			r := rig.Own(t, twoTypes(flags, true))
			r.Prints("srun -N2 --exclusive --gpu_cmode=shared cuda-modes", all, all)
			r.Prints("salloc -Q -N2 --exclusive --gpu_cmode=shared srun cuda-modes", all, all)
			r.Plugstack("required gpu_cmode.so partition_default=shared:Viz")
			r.Prints("srun -N2 --exclusive -p Viz cuda-modes", all, all)
		})
	}
}

func TestPromiseJobWideModeHoldsOnEachTypeOfGPU(t *testing.T) {
	options := twoTypes("contain", false)
	options.Plugin = "partition_default=shared:Viz"
	withAndWithoutDeviceCgroup(t, options, func(t *testing.T, r *rig.Rig) {
		neighbour := r.Hold("bob", "a", "srun -w n1 --gres gpu:a:1 hold a")
		for _, asks := range []string{"--gpu_cmode=shared", "-p Viz"} {
			job := allocate(r, "-N2 --gres gpu:a:1,gpu:b:1 "+asks)
			modesBecome(r, "ESSE", "SESE")
			r.OK("scancel " + job)
			r.Ended(job)
		}
		assert.Equal(t, []int{1, 2}, r.N1.ChangedDevices())
		neighbour.Finish()
	})
}

func TestPromiseEachPartOfAnArrayOrAHeterogeneousJobFindsItsOwnGPUs(t *testing.T) {
	r := rig.Own(t, cluster.Options{NoDeviceCgroup: true, Conf: []string{
		"PrologFlags=", "SchedulerType=sched/backfill", "SchedulerParameters=bf_interval=1,batch_sched_delay=0,sched_interval=1",
	}})
	outputs := func(sbatch string) string {
		r.OK("rm -f out.*; sbatch -o out.%a -w n1 --array=1-3 " + sbatch)
		r.Until("the array has ended", func() bool { return r.NoneQueued("-u alice") })
		return r.OK("cat out.*")
	}
	neighbour := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
	assert.Equal(t, lines("ran", "ran", "ran"), outputs("--wrap 'SLURM_GPU_CMODE=shared srun echo ran'"))
	// The first component's number also stands for the whole job.
	r.Prints("salloc -Q -w n1 --gres gpu:1 : -w n2 --gres gpu:2 srun --het-group=0 --gres none --gpu_cmode=shared $Q", exclusive, shared, exclusive, exclusive)
	assert.Equal(t, []int{1}, r.N1.ChangedDevices())
	neighbour.Finish()
	assert.Equal(t, lines(shared, shared, shared), outputs("--exclusive --wrap 'srun --gpu_cmode=shared $Q | uniq'"))
}

func TestPromiseExportedArrayIDsReachNoOtherJob(t *testing.T) {
	r := rig.Own(t, slurmsDefaults)
	array := r.OK("sbatch --parsable -w n1 --array=5 --gres gpu:1 --wrap 'hold a'")
	r.Reached("a")
	r.Prints("salloc -Q -w n1 --gres gpu:1 env SLURM_ARRAY_JOB_ID="+array+" SLURM_ARRAY_TASK_ID=5 srun --gres none --gpu_cmode=prohibited $Q",
		exclusive, prohibited, exclusive, exclusive)
	assert.Equal(t, []int{1}, r.N1.ChangedDevices())
	r.Continue("a")
}

func TestPromiseJobTakesNoNoteOfAnEarlierJobWithItsNumber(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		neighbour := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
		r.Admin(r.N1, `mkdir -m 700 /run/gpu_cmode; cd /run/gpu_cmode; touch keep5
			echo '{"version":1,"mode":"prohibited","gpus":"0"}' | tee job2 default3 job4; echo '{"version":1,"gpus":"0"}' >gpus5`)
		spyOn(r, r.N1)
		for range 2 {
			r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
		}
		r.Settled()
		assert.Empty(t, r.N1.WorkerVerbs())
		assert.Equal(t, "modes shared", r.Batch("sbatch -w n1 --gres gpu:1", "srun --gpu_cmode=shared cuda-modes; srun --gres none true"))
		last := r.Hold("alice", "b", "srun -w n1 --gres gpu:1 hold b")
		assert.Equal(t, []string{"n1: /run/gpu_cmode/keep5"}, r.N1.Traces())
		assert.Equal(t, []int{1}, r.N1.ChangedDevices())
		last.Finish()
		neighbour.Finish()
	})
}

func TestPromiseStepWithNoGPUOfItsOwnWaitsForTheRepairOfItsJobsGPUs(t *testing.T) {
	r := rig.Own(t, slurmsDefaults)
	questions := watchQuestions(r, r.N1, "[ ! -e /silent ] || "+silence)
	r.OK("srun -w n1 --exclusive true")
	assert.Zero(t, questions(), "nothing is left to repair")

	failRestore(t, r, "error 999")
	assert.Contains(t, lines(r.Refused("srun -w n1 --exclusive echo ran")...), "an earlier step has left a GPU prohibited")
	r.Prints("salloc -Q -w n1 --gres gpu:1 srun --gres none echo ran", "ran")
	r.Prints("srun -w n1 echo ran", "ran")
	r.Admin(r.N1, "touch /silent")
	r.Prints("srun -w n1 --exclusive echo ran", "ran")
	r.Admin(r.N1, "rm /silent")

	r.AllEnded()
	r.N1.Faults()
	owner := allocate(r, "-w n1 --gres gpu:1")
	r.Prints("salloc -Q -w n1 --gres gpu:1 srun --gres none $Q", prohibited, exclusive, exclusive, exclusive)
	r.OK("scancel " + owner + "; rm a.up a.go")

	failRestore(t, r, "error 999")
	r.N1.Faults()
	r.Prints("srun -w n1 --exclusive $Q | uniq", exclusive)
}

func TestStepWithNoGPUOfItsOwnMakesAPendingResetUnlessItsJobWasRunning(t *testing.T) {
	r := rig.Own(t, slurmsDefaults)
	questions := watchQuestions(r, r.N1, "")
	r.N1.SetModes("SSSS")
	old := allocate(r, "-w n1 --gres gpu:1")
	r.Admin(r.N1, "gpu-cmode reset")
	asked := questions()
	r.Prints("srun --jobid "+old+" --gres none $Q | uniq", shared)
	assert.Equal(t, asked, questions())
	r.Prints("salloc -Q -w n1 --gres gpu:1 srun --gres none $Q", shared, exclusive, shared, shared)
	r.OK("scancel " + old)
}

func TestControllerIsAskedOnlyWhereThePrologCannotKnow(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]cluster.Options{"contain": {NoDeviceCgroup: true}, "Slurm's defaults": slurmsDefaults} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, options)
			questions := watchQuestions(r, r.N1, "")
			r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=shared cuda-modes", "modes shared")
			assert.Equal(t, "modes shared", r.Batch("sbatch -w n1 --gres gpu:1 --gpu_cmode=shared", "srun cuda-modes"))
			assert.Zero(t, questions(), "each step has Slurm's list")
			r.Prints("srun -w n1 --exclusive --gpu_cmode=shared $Q | uniq", shared)
			assert.Equal(t, shared, r.Batch("sbatch -w n1 --exclusive --gpu_cmode=shared", "srun $Q | uniq"))
			assert.Equal(t, name == "contain", questions() == 0)
		})
	}
}

// On a busy node, the worker may get to read the answer only some time after the program has ended.
func TestControllersAnswerCountsThoughItsEndComesLate(t *testing.T) {
	r := rig.Own(t, slurmsDefaults)
	watchQuestions(r, r.N1, "{ sleep 2 & }")
	r.Prints("srun -w n1 --exclusive --gpu_cmode=shared cuda-modes", "modes shared shared shared shared")
}

func TestSecondTerminalIsLetInWhenOneOfItsJobsGPUsIsLost(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{Plugin: "partition_default=shared:Viz"}, func(t *testing.T, r *rig.Rig) {
		for name, asks := range map[string]string{"a": "--gpu_cmode=shared", "b": "-p Viz"} {
			job := r.OK("sbatch --parsable -w n1 --gres gpu:2 " + asks + " --wrap 'hold " + name + "'")
			r.Reached(name)
			terminal := "srun --overlap --jobid " + job
			for _, fault := range []string{"* 1 error 15", "nvmlInit_v2 -1 error 999"} {
				r.N1.Faults(fault)
				r.Prints(terminal+" printenv SLURM_STEP_GPU_CMODE", "shared")
				assert.Len(t, r.Refused(terminal+" --gpu_cmode=prohibited true"), 1)
			}
			r.N1.Faults()
			r.Continue(name)
			r.Ended(job)
		}
	})
}
