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

func TestPromiseInteractiveStepCannotOverruleANumberedStep(t *testing.T) {
	r := withMPS(rig.Usual(t))
	for asked, advice := range map[string]string{"prohibited": "wait for that step, or ask for the same mode", "mps": "ask for mps"} {
		job := allocate(r, "-w n1 --gres gpu:1")
		srun := "sleep 1; srun --jobid " + job + " --gpu_cmode=" // Slurm takes one interactive step a second
		step := r.Hold("alice", asked, srun+asked+" hold "+asked)
		refusal := r.Refused(srun + "shared --interactive $Q")
		require.Len(t, refusal, 1)
		assert.Contains(t, refusal[0], advice)
		r.Prints(srun+asked+" --interactive printenv SLURM_STEP_GPU_CMODE", asked)
		step.Finish()
		r.Prints(srun+"shared --interactive $Q", shared)
		r.OK("scancel " + job)
		r.AllEnded()
	}
}

// firstRankLeaves is a task of which rank 0 ends at once. The others wait until slurmstepd
// has reaped it, and a while longer, before they look.
const firstRankLeaves = `#!/bin/bash
if [ $SLURM_PROCID = 0 ]; then echo $$ >pid.new; exec mv pid.new pid; fi
until [ -e pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.1; done
sleep 0.5; $Q
`

func TestPromiseFirstTaskToExitLeavesModeInForce(t *testing.T) {
	r := rig.Usual(t)
	r.Write("task", firstRankLeaves)
	r.Prints("srun -N1 -n3 --gres gpu:1 --gpu_cmode=shared ./task", shared, shared)
	assert.Equal(t, "EEEE", r.N1.Modes())
}

func TestPluginListedTwiceStillKeepsTheMode(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so\nrequired gpu_cmode.so")
	r.Write("task", firstRankLeaves)
	r.Prints("srun -N1 -n2 --gres gpu:1 --gpu_cmode=shared ./task", shared)
}

func TestPromiseScriptKeepsItsModeAroundInnerSteps(t *testing.T) {
	r := rig.Usual(t)
	r.N1.Faults("nvmlInit_v2 -1 sleep 400")
	out := r.Batch("sbatch --gres gpu:1 --gpu_cmode=shared", `
		srun $Q; $Q
		srun --gpu_cmode=prohibited $Q; $Q
		srun --gpu_cmode=exclusive false 2>/dev/null; $Q
		srun --gres=none true; $Q`)
	assert.Equal(t, lines(shared, shared, prohibited, shared, shared, shared), out)
}

func TestPromiseStepCannotOverruleARunningStep(t *testing.T) {
	r := rig.Usual(t)
	job := r.Hold("alice", "a", "salloc -w n1 --gres gpu:2 srun --overlap --gres gpu:1 --gpu_cmode=shared hold a")
	beside := "srun --overlap --gres gpu:2 --jobid " + job.Job

	assert.Equal(t, []string{"n1: cannot set /dev/nvidia0 to prohibited: job " + job.Job +
		" step 0 (alice) holds it in mode shared: wait for that step, or ask for the same mode"},
		r.Refused(beside+" --gpu_cmode=prohibited $Q"))
	assert.Equal(t, "SEEE", r.N1.Modes())

	r.Prints(beside+" --gpu_cmode=shared $Q", shared, shared)
	assert.Equal(t, "SEEE", r.N1.Modes())
	assert.Zero(t, job.Finish().Code)
}

func TestStepsChangeExactlyTheirOwnGPUs(t *testing.T) {
	r := rig.Own(t, noContain)
	for name, c := range map[string]struct{ script, n1, n2 string }{
		"per-task": {"srun -w n1 -n2 --gpus-per-task=1 --gpu_cmode=shared", "SSEE", "EEEE"},
		"unbound":  {"srun -w n1 -n3 --gpus-per-task=1 --gpu-bind=none --gpu_cmode=prohibited", "PPPE", "EEEE"},
		"one-of-4": {"salloc -w n1 --gres gpu:4 srun --gres gpu:1 --gpu_cmode=shared", "SEEE", "EEEE"},
		"no-gpu":   {"salloc -w n1 --gres gpu:4 --gpu_cmode=shared srun --gres none", "EEEE", "EEEE"},
		"cpu-job":  {"srun --gpu_cmode=shared", "EEEE", "EEEE"},
	} {
		job := r.Hold("alice", name, c.script+" hold "+name)
		r.Until(name+" has its modes", func() bool { return r.N1.Modes() == c.n1 })
		assert.Equal(t, c.n2, r.N2.Modes(), name)
		assert.Empty(t, rig.Messages(job.Finish().Err), name)
		assert.Equal(t, "EEEE", r.N1.Modes(), name)
	}
}

func TestHeterogeneousJobsChangeOnlyComponentsWithGPUs(t *testing.T) {
	// Only the backfill scheduler starts heterogeneous jobs. Without a device cgroup, a component with no GPU can open some.
	r := rig.Own(t, cluster.Options{NoDeviceCgroup: true, Conf: []string{
		"SchedulerType=sched/backfill", "SchedulerParameters=bf_interval=1,batch_sched_delay=0,sched_interval=1",
	}})
	job := r.Hold("alice", "b", "srun -w n1 --gpu_cmode=shared hold b : -w n2 --gres gpu:2 hold a")
	r.Reached("a")
	assert.Equal(t, "EEEE SSEE", r.N1.Modes()+" "+r.N2.Modes())
	r.Continue("a")
	assert.Zero(t, job.Finish().Code)

	assert.Equal(t, prohibited, r.Batch("sbatch",
		"#SBATCH -w n1 --gpu_cmode=prohibited\n#SBATCH hetjob\n#SBATCH -w n2 --gres gpu:1\nsrun --het-group=1 $Q | sed -n 1p"))

	refusal := r.Refused("srun --gres gpu:1 --gpu_cmode=shared $Q : --gres gpu:1 --gpu_cmode=prohibited $Q")
	assert.Contains(t, strings.Join(refusal, "|"), "components of a heterogeneous job cannot differ in mode")
	for _, command := range []string{"sbatch --gres gpu:1 : %s --wrap true", "salloc --gres gpu:1 : %s true", "srun --gres gpu:1 true : %s true"} {
		refusal = r.Refused(fmt.Sprintf(command, "--gres gpu:1 --gpu_cmode=prohibited"))
		assert.Contains(t, strings.Join(refusal, "|"), "give --gpu_cmode in the first component")
	}
}
