package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// withDisplay has a card, /dev/nvidia2, that gres.conf leaves out on purpose.
var withDisplay = cluster.Options{Gres: "gpu:3", GresConf: "Name=gpu File=/dev/nvidia[0-1,3]", Plugin: allowMPS + " partition_default=prohibited:Viz"}

func TestPromiseRequestBesideAnUnmanagedCardIsMetAndCUDAGetsTheJobsGPU(t *testing.T) {
	r := rig.Own(t, withDisplay)
	neighbour := r.Hold("bob", "a", "srun -w n1 --gres gpu:2 hold a")
	const job = " -Q -w n1 --gres gpu:1 "
	r.Prints("srun"+job+"--gpu_cmode=shared cuda-modes -v", "direct GPU-n1-3=shared")
	r.Prints("srun"+job+"-p Viz cuda-modes -v", "direct GPU-n1-3=prohibited")
	r.Prints("srun"+job+"--gpu_cmode=mps cuda-modes -v", "server GPU-n1-3=exclusive")
	assert.Equal(t, lines("direct GPU-n1-3=shared", "direct GPU-n1-3=shared"), r.Batch("sbatch -w n1 --gres gpu:1 --gpu_cmode=shared", "cuda-modes -v; srun cuda-modes -v"))
	r.Prints("srun"+job+"printenv CUDA_VISIBLE_DEVICES", "0")
	r.Prints("srun -w n1 --gpu_cmode=shared echo no GPU", "no GPU")
	held := allocate(r, "-w n1 --gres gpu:1 --gpu_cmode=shared")
	modesBecome(r, "EEES", "EEEE")
	r.OK("scancel " + held)
	neighbour.Finish()

	r.Prints("srun -w n1 -n3 --gpus-per-task=1 --gpu_cmode=shared cuda-modes -v | sort", "direct GPU-n1-0=shared", "direct GPU-n1-1=shared", "direct GPU-n1-3=shared")
	r.Prints("srun -w n1 --gres gpu:3 --gpu_cmode=shared cuda-modes", "modes shared shared shared")
	assert.Equal(t, []int{0, 1, 3}, r.N1.ChangedDevices())
	assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode check"))
}

func TestPromiseNoCommandChangesAnUnmanagedCard(t *testing.T) {
	withAndWithoutDeviceCgroup(t, withDisplay, func(t *testing.T, r *rig.Rig) {
		r.N1.SetModes("SSSS")
		job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 hold a")
		r.Admin(r.N1, "gpu-cmode reset")
		r.Admin(r.N1, `echo '{"version":1,"mode":"exclusive","index":2}' >/run/gpu_cmode/due2`) // as version 0.2.0 left it
		job.Finish()
		r.AllEnded()
		r.Admin(r.N1, "gpu-cmode reset; SLURMD_NODENAME=n1 /kit/gpu-cmode-health")
		assert.Equal(t, "EESE", r.N1.Modes())
		assert.Contains(t, r.Admin(r.N1, "gpu-cmode status"), "GPU-n1-2  shared (not Slurm's)")

		r.N1.Faults("nvmlDeviceGetComputeMode 2 error 15")
		assert.Zero(t, r.N1.Root("gpu-cmode check --node-only").Code, "no job needs that card")
		r.Admin(r.N1, "sed -i '$d' /driver/gpus")
		assert.Contains(t, r.N1.Root("gpu-cmode check --node-only").Err, "Slurm gives n1 3 GPUs, but the driver has 2")
		r.N1.ResetDriver()
	})
}

func TestPromiseResetChangesNothingOnANodeWithNoGPUGres(t *testing.T) {
	r := rig.Own(t, cluster.Options{Gres: "tmp:1", GresConf: "Name=tmp Count=1", Conf: []string{"GresTypes=tmp"}})
	r.N1.SetModes("SPSS")
	assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode reset"))
	assert.Empty(t, r.N1.Changes())
	result := r.N1.Root("gpu-cmode check")
	assert.Zero(t, result.Code)
	assert.Contains(t, result.Err, "warning: n1 refuses a request for shared: Slurm does not assign this node's GPUs to jobs")
	r.N1.SetModes("EEEE")
}

func TestPromiseCardThatSlurmdStillGivesOutIsNotTakenForAnUnmanagedOne(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := allocate(r, "-w n1 --gres gpu:4")
	r.Admin(r.N1, "cd /etc/slurm; sed -i s/gpu:4/gpu:3/ slurm.conf; sed -i s/0-3/0-2/ gres.conf")
	assert.Contains(t, lines(r.Refused("srun --jobid "+job+" --gpu_cmode=shared true")...), "have the site restart slurmd")
	assert.Empty(t, r.N1.Changes())
	r.OK("scancel " + job)
	r.AllEnded()

	// A new count of GPUs needs a new controller too.
	r.Admin(r.Login, "pid=$(cat /run/slurmctld.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done; slurmctld -c")
	for _, node := range r.Nodes() {
		require.NoError(t, node.RestartSlurmd())
	}
	r.Until("the nodes are back", r.Idle)
	r.Prints("srun -w n1 --gres gpu:3 --gpu_cmode=shared cuda-modes", "modes shared shared shared")
}
