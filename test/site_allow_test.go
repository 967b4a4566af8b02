package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseNodeThatAllowsNoModeNeverHasAModeChanged(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: "allow=none node_allow=shared,mps:n1 partition_default=shared:Viz node_default=shared:n2"})
	r.N2.SetModes("PESE")
	assert.Equal(t, []string{`this site does not allow mode "prohibited": use shared or mps`}, r.Refused("sbatch --gpu_cmode=prohibited --wrap true"))
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q", shared)
	r.Prints("srun -w n1 -p Viz --gres gpu:1 $Q", shared)
	assertServed(t, r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app"), "n1-0", 1)

	refusal := []string{`n2: this node does not allow mode "shared", which is allowed on n1: run there, or use no mode`}
	assert.Equal(t, refusal, r.Refused("srun -w n2 --gres gpu:1 --gpu_cmode=shared $Q"))
	assert.Equal(t, refusal, r.Refused("salloc -w n2 --gres gpu:1 --gpu_cmode=shared srun $Q"))
	assert.Equal(t, refusal, rig.Messages(r.Batch("sbatch -w n2 --gres gpu:1 --gpu_cmode=shared", "$Q")))
	r.Prints("srun -w n2 --gpu_cmode=shared echo no GPU", "no GPU")
	assert.Equal(t, lines(prohibited, prohibited), r.Batch("sbatch -w n2 -p Viz --gres gpu:1", "$Q; srun $Q"))
	assert.Equal(t, cluster.Result{Out: "n2 allows no mode, so its GPUs get no default"}, r.N2.Root("gpu-cmode reset && gpu-cmode check && ! gpu-cmode status | grep !"))
	assert.Zero(t, r.N2.Calls(""))
	assert.Equal(t, "PESE", r.N2.Modes())
	r.N2.Faults("nvmlInit_v2 -1 error 9")
	assert.Zero(t, r.N2.Root("gpu-cmode reset && gpu-cmode check").Code, "nor does its boot wait for a driver")
	r.N2.SetModes("EEEE")
}

func TestJobThatRunsWhileItsNodeIsTakenOutStillPutsItsGPUBack(t *testing.T) {
	r := rig.Usual(t)
	job := r.Hold("alice", "a", "salloc -w n1 --gres gpu:1 --gpu_cmode=shared hold a")
	modesBecome(r, "SEEE", "EEEE")
	r.Plugstack("required gpu_cmode.so node_allow=:n1")
	r.Admin(r.N1, "gpu-cmode reset")
	assert.Equal(t, "SEEE", r.N1.Modes())
	job.Finish()
	modesBecome(r, "EEEE", "EEEE")
}

func TestPromiseAllowIsEnforcedOnTheNodeToo(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so allow=shared,exclusive")
	const refusal = `this site does not allow mode "prohibited": use shared or exclusive`
	assert.Equal(t, []string{refusal}, r.Refused("srun --gres gpu:1 --gpu_cmode=prohibited $Q"))
	for _, name := range []string{"SLURM_GPU_CMODE", "_SLURM_SPANK_OPTION_gpu_cmode_gpu_cmode", "_SLURM_SPANK_OPTION_lua_gpu_cmode"} {
		assert.Contains(t, r.Refused(name+"=prohibited srun -w n1 --gres gpu:1 $Q"), "n1: "+refusal, name)
	}
	assert.Zero(t, r.N1.Calls(""))
	r.Prints("srun --gres gpu:1 --gpu_cmode=shared $Q", shared)
}
