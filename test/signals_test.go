package test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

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
