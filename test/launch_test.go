package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// inBothOrders returns plugstack.conf with test/standin/picky.c before our plugin, and after it.
func inBothOrders(acts string) []string {
	picky, ours := "required /kit/picky.so "+acts, "required gpu_cmode.so "+allowMPS
	return []string{lines(picky, ours), lines(ours, picky)}
}

// fewSeconds is far more than a step takes to end, and far less than any of Slurm's limits.
func fewSeconds() time.Duration { return time.Duration(8+4*cluster.Slowness()) * time.Second }

func TestPromiseLaunchThatAnotherPluginFailsEndsAtOnce(t *testing.T) {
	forEach(t, "cgroup linuxproc contain_spank", func(t *testing.T, r *rig.Rig) {
		for _, acts := range []string{
			"task_post_fork:1:fail", "task_post_fork:0:fail", "task_post_fork:3:fail",
			"task_post_fork:3:1 task_post_fork:3:fail", // perhaps after the tasks have their mode
		} {
			for _, plugstack := range inBothOrders(acts) {
				r.Plugstack(plugstack)
				began := time.Now()
				result := r.Try("srun -w n1 -n4 --gres gpu:1 --gpu_cmode=shared echo ran")
				r.AllEnded()
				require.Less(t, time.Since(began), fewSeconds(), plugstack)
				assert.Empty(t, result.Out, plugstack)
				assert.Equal(t, "EEEE", r.N1.Modes(), plugstack)
			}
		}
	})
}

func TestPromiseNoOtherFaultOfAPluginLeavesAProcessOfOurs(t *testing.T) {
	r := rig.Usual(t)
	for _, acts := range []string{
		"user_init:all:fail", "task_init_privileged:all:fail", "task_exit:all:fail",
		"task_init_privileged:0:die task_exit:all:fail", "task_init_privileged:0:die task_post_fork:0:fail",
	} {
		for i, plugstack := range inBothOrders(acts) {
			r.Plugstack(plugstack)
			began := time.Now()
			r.Try("srun -w n1 -n2 --gres gpu:1 --gpu_cmode=" + []string{"prohibited", "mps"}[i] + " true")
			r.AllEnded()
			require.Less(t, time.Since(began), fewSeconds(), plugstack)
			assert.Equal(t, "EEEE", r.N1.Modes(), plugstack)
		}
	}
}

func TestPromiseSlowLaunchIsNotAFailedOne(t *testing.T) {
	t.Parallel()
	for acts, tasks := range map[string]int{
		"task_post_fork:0:33": 4, "task_init_privileged:2:33": 4, "task_init_privileged:0:die task_post_fork:1:5": 3,
	} {
		t.Run(acts, func(t *testing.T) {
			r := rig.Usual(t)
			r.Plugstack(inBothOrders(acts)[0])
			result := r.Try("srun -w n1 -n4 --gres gpu:1 --gpu_cmode=shared $Q")
			assert.Equal(t, lines(slices.Repeat([]string{shared}, tasks)...), result.Out, result)
		})
	}
}

func TestStepWithThousandsOfTasksGetsItsMode(t *testing.T) {
	r := rig.Alone(t, cluster.Options{Conf: []string{"MaxTasksPerNode=3000", "MessageTimeout=100"}, Lookout: true})
	tasks := 3000
	if cluster.Slowness() > 1 {
		tasks = 512 // a guest has no memory for more
	}
	out := r.OK(fmt.Sprint("srun -w n1 --overcommit -n ", tasks, " --gres gpu:1 --gpu_cmode=shared printenv SLURM_STEP_GPU_CMODE"))
	assert.Equal(t, tasks, strings.Count(out, "shared"))
}

// Slurm takes such a task for running until its children have ended.
func TestPromiseModeHoldsForChildrenThatSrunWaitsFor(t *testing.T) {
	forEach(t, "wait_for_children", func(t *testing.T, r *rig.Rig) {
		const srun = "srun -w n1 --wait-for-children --gpu_cmode=shared "
		assert.Equal(t, cluster.Result{Out: shared}, r.Try(srun+"-Q --gres gpu:1 bash -c '(sleep 5; $Q) &'"))
		assert.Equal(t, "EEEE", r.N1.Modes())
		r.Prints(srun+"bash -c '(sleep 1; echo ran) &'", "ran")
	})
}

func TestPromiseProgramStartsWithTheSignalsThatItWouldHaveHad(t *testing.T) {
	t.Parallel()
	for _, ignored := range []string{"PIPE", "HUP,INT,QUIT,USR1,ALRM"} {
		t.Run(ignored, func(t *testing.T) {
			slurmd := "#!/bin/sh\nexec env --ignore-signal=" + ignored + ` --block-signal=USR2,PROF /usr/sbin/slurmd "$@"`
			r := rig.Own(t, cluster.Options{Commands: map[string]string{"slurmd": slurmd}})
			const look = "srun --gres gpu:1 grep -E '^Sig(Blk|Ign|Cgt)' /proc/self/status"
			with := r.OK("SLURM_GPU_CMODE=shared " + look)
			r.Plugstack("")
			assert.Equal(t, r.OK(look), with)
		})
	}
}
