package test

import (
	"fmt"
	"slices"
	"sync"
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

// trace attaches strace to a process of n1, and returns what detaches it.
func trace(r *rig.Rig, pid, options string) (detach func()) {
	tracer := r.N1.Start("root", "strace -f -o /dev/null -p "+pid+" "+options+" & echo $! >/run/tracer; wait")
	r.Until("strace has every thread", func() bool { return r.N1.Root(`grep -qx 'TracerPid:.0' /proc/`+pid+"/task/*/status").Code == 1 })
	return sync.OnceFunc(func() {
		r.N1.Root("kill -9 $(cat /run/tracer)")
		tracer.Wait()
	})
}

// On a machine of any speed, the last task hears of its mode only after its deadline.
func TestPromiseNoTaskFailsBecauseTheWorkerIsSlowToTellIt(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required /kit/picky.so task_init_privileged:0:hold\nrequired gpu_cmode.so timeout=" + timeout)
	tasks := 4 + 3*cluster.Slowness()
	step := r.Login.Start("alice", fmt.Sprint("srun -w n1 --gres gpu:1 --gpu_cmode=shared -n ", tasks, " $Q"))
	r.Until("the worker has started the driver", func() bool { return r.N1.Calls("nvmlDeviceGetCount") > 0 })
	detach := trace(r, r.N1.Workers()[0], "-e trace=sendmsg -e inject=sendmsg:delay_enter=400ms")
	r.Continue("picky")
	result := step.Wait()
	detach()
	assert.Equal(t, lines(slices.Repeat([]string{shared}, tasks)...), result.Out, result)
}

// Slurm takes such a task for running until its children have ended.
func TestPromiseModeHoldsForChildrenThatSrunWaitsFor(t *testing.T) {
	forEach(t, "wait_for_children", func(t *testing.T, r *rig.Rig) {
		const srun = "srun -w n1 --wait-for-children --gpu_cmode=shared "
		assert.Equal(t, cluster.Result{Out: shared}, r.Try(srun+"-Q --gres gpu:1 bash -c '(sleep 5; $Q) &'"))
		assert.Equal(t, "EEEE", r.N1.Modes())
		r.Prints(srun+"bash -c '(sleep 1; echo ran) &'", "ran")
		// The worker of an inner step ends long before the step, and Slurm must not complain of that.
		assert.Equal(t, shared, r.Batch("sbatch -w n1 --gres gpu:1 --gpu_cmode=shared", srun+"bash -c '(sleep 5; $Q) &'"))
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

// startOnAHungDriver returns a job whose script or task waits for the driver's start.
func startOnAHungDriver(r *rig.Rig, submit string) (*cluster.Process, string) {
	r.AllEnded()
	r.N1.Faults("nvmlInit_v2 -1 hang 0")
	starts := r.N1.Calls("nvmlInit")
	process := r.Login.Start("alice", submit+" -w n1 --gres gpu:1 --gpu_cmode=prohibited ./program")
	r.Until("the worker is in the driver", func() bool { return r.N1.Calls("nvmlInit") > starts })
	time.Sleep(time.Duration(cluster.Slowness()) * 200 * time.Millisecond) // Slurm takes signals once the step is up
	return process, r.OK("squeue -ho %i")
}

func TestPromiseSignalEndsATaskThatWaitsForTheDriver(t *testing.T) {
	// With contain, a script is not launched while the job-wide claim waits.
	forEach(t, "linuxproc no_contain", func(t *testing.T, r *rig.Rig) {
		r.Write("program", "#!/bin/sh\ntouch ran")
		for cancel, submit := range map[string]string{
			"scancel ": "sbatch", "scancel -b -s USR1 ": "sbatch", "scancel -s INT ": "srun -n2", "scancel -s HUP ": "srun",
		} {
			process, job := startOnAHungDriver(r, submit)
			r.OK(cancel + job)
			time.Sleep(time.Duration(cluster.Slowness()) * 300 * time.Millisecond) // for the signal to arrive
			r.N1.Faults()
			process.Wait()
			r.AllEnded()
			require.NoFileExists(t, r.Home("ran"), cancel)
			assert.Equal(t, "EEEE", r.N1.Modes())
		}
	})
}

func TestHarmlessSignalLeavesAWaitingTaskAlone(t *testing.T) {
	r := rig.Usual(t)
	r.Write("program", "#!/bin/sh\n$Q")
	process, job := startOnAHungDriver(r, "srun")
	r.OK("scancel -s CONT " + job + "; scancel -s 28 " + job)
	r.N1.Faults()
	assert.Equal(t, prohibited, process.Wait().Out)
}

func TestPromiseSuspensionDoesNotCountTowardsTheTimeout(t *testing.T) {
	forEachProctrack(t, func(t *testing.T, r *rig.Rig) {
		limit := time.Duration(4+cluster.Slowness()) * time.Second // Slurm takes 2 s to suspend
		r.Plugstack("required gpu_cmode.so timeout=" + limit.String())
		r.Write("program", "#!/bin/sh\n$Q")
		process, job := startOnAHungDriver(r, "srun")
		r.Admin(r.Login, "scontrol suspend "+job)
		time.Sleep(3 * time.Second)
		r.N1.Faults()
		time.Sleep(limit + 2*time.Second)
		r.Admin(r.Login, "scontrol resume "+job)
		result := process.Wait()
		assert.Equal(t, prohibited, result.Out, result)
	})
}
