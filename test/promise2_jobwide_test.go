package test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseJobWideModeHoldsOnEveryNode(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		other := r.Hold("bob", "other", "srun -w n2 --gres gpu:1 hold other")
		for name, submit := range map[string]string{
			"a": "sbatch -N2 --gres gpu:2 --gpu_cmode=shared --wrap 'hold a'",
			"b": "salloc -N2 --gres gpu:2 --gpu_cmode=shared hold b",
		} {
			job := r.Hold("alice", name, submit)
			modesBecome(r, "SSEE", "ESSE")
			step := r.Hold("alice", name+"2", "srun --jobid "+job.Job+" -N1 -w n2 --gres gpu:1 --gpu_cmode=prohibited hold "+name+"2")
			assert.Equal(t, "EPSE", r.N2.Modes())
			step.Finish()
			assert.Equal(t, "ESSE", r.N2.Modes())
			job.Finish()
			r.Ended(job.Job)
			assert.Equal(t, "EEEE EEEE", r.N1.Modes()+" "+r.N2.Modes())
		}
		other.Finish()
	})
}

func TestJobWideClaimThatFailsIsUndone(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Plugstack("required gpu_cmode.so timeout=" + timeout)
	for name, fault := range map[string]string{"a": "error 15", "b": "hang 0"} {
		r.N1.Faults("nvmlDeviceSetComputeMode 1 " + fault)
		job := r.Hold("alice", name, "salloc -w n1 --gres gpu:2 --gpu_cmode=prohibited srun --gres none hold "+name)
		assert.Equal(t, "EEEE", r.N1.Modes(), fault)
		job.Finish()
	}
	assert.Equal(t, 2, strings.Count(r.N1.Log(), "gets no job-wide mode: cannot set /dev/nvidia1"))
	repairDriver(r)
}

func TestPromiseJobWideClaimKeepsNoWorker(t *testing.T) {
	forEach(t, "cgroup contain_spank", func(t *testing.T, r *rig.Rig) {
		r.Plugstack("required gpu_cmode.so partition_default=prohibited:Viz")
		r.Ended(r.OK("sbatch --parsable --gres gpu:1 --gpu_cmode=shared --wrap true"))
		const killExtern = `kill -9 $(pgrep -f '^slurmstepd: .*\.extern')`
		for name, c := range map[string]struct{ asks, harm string }{
			"request":     {"--gpu_cmode=prohibited", "true"},
			"default":     {"-p Viz", "true"},
			"killed":      {"--gpu_cmode=prohibited", killExtern},
			"killedInViz": {"-p Viz", killExtern},
		} {
			job := r.OK("sbatch --parsable --no-requeue -N2 --gres gpu:1 " + c.asks + " --wrap 'hold " + name + "'")
			r.Reached(name)
			modesBecome(r, "PEEE", "PEEE")
			r.Until("the extern step's worker has gone", func() bool { return r.N2.Workers() == nil })
			r.Ended(r.OK("srun -w n2 --gres gpu:1 --gpu_cmode=shared printenv SLURM_JOB_ID"))
			r.Admin(r.N2, c.harm)
			assert.Equal(t, "PEEE", r.N2.Modes(), name)
			r.OK("scancel " + job)
			r.AllEnded()
			assert.Equal(t, "EEEE EEEE", r.N1.Modes()+" "+r.N2.Modes(), name)
		}
	})
}
