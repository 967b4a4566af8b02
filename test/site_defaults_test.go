package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestNodeDefaultHoldsOnItsNodesAlone(t *testing.T) {
	r := rig.Own(t, cluster.Options{Configless: true, Plugin: "node_default=shared:n[1,7-9] node_default=prohibited:N2"})
	r.Prints("srun -N2 --gres gpu:4 --gpu_cmode=prohibited true")
	assert.Equal(t, "SSSS EEEE", r.N1.Modes()+" "+r.N2.Modes())
	for _, node := range r.Nodes() {
		assert.Equal(t, cluster.Result{Err: `gpu_cmode: warning: node_default= names "N2", "n7", "n8", "n9", but slurm.conf has no such node: check the spelling and the letter case`},
			node.Root("gpu-cmode check && gpu-cmode reset && ! gpu-cmode status | grep !"))
		// At boot, a configless node has only the copy that its unit names.
		node.SetModes("PPPP")
		r.Admin(node, "SLURM_CONF=/none gpu-cmode reset --plugstack /cluster/etc/plugstack.conf")
	}
	assert.Equal(t, "SSSS EEEE", r.N1.Modes()+" "+r.N2.Modes())
	r.N1.SetModes("EEEE")
}

func TestPromisePartitionDefaultHoldsInItsPartitionAlone(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: "partition_default=shared:other,Viz"})
	r.Prints("srun -p Viz --gres gpu:1 bash -c '$Q; echo $SLURM_STEP_GPU_CMODE ${SLURM_GPU_CMODE-unset}'", shared, "shared unset")
	r.Prints("salloc -p Viz -N2 --gres gpu:1 srun $Q", shared, shared)
	assert.Equal(t, lines(shared, prohibited, shared), r.Batch("sbatch -p Viz --gres gpu:1", "$Q; srun --gpu_cmode=prohibited $Q; srun $Q"))
	r.Admin(r.Login, "scontrol update partition=all state=down")
	r.Prints("srun -p all,Viz --gres gpu:1 $Q", shared)
	r.Admin(r.Login, "scontrol update partition=all state=up; scontrol update partition=Viz state=down")
	r.AllEnded()
	assert.Contains(t, r.N1.Log(), "step 0 (alice): partition_default=shared result=shared gpus=/dev/nvidia0")

	spyOn(r, r.N1)
	calls := r.N1.Calls("")
	r.Prints("srun -w n1 -p Viz,all --gres gpu:1 $Q", exclusive)
	r.Prints("salloc -w n1 --gres gpu:1 env SLURM_JOB_PARTITION=Viz srun $Q", exclusive)
	r.AllEnded()
	assert.Equal(t, calls, r.N1.Calls(""))
	assert.Empty(t, r.N1.WorkerVerbs())
	r.Admin(r.Login, "scontrol update partition=Viz state=up")
}

func TestPromisePartitionDefaultHoldsForARequeuedJob(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: noContain.Conf, Plugin: "partition_default=shared:Viz"})
	job := r.OK(`sbatch --parsable --requeue -o out -p Viz -N2 --gres gpu:1 --wrap '$Q; srun $Q; hold a$SLURM_RESTART_COUNT'`)
	r.Reached("a")
	spyOn(r, r.N2)
	requeue(r, job, func() {})
	r.Reached("a1")
	if cluster.Slurm() < 2511 { // later ones tell a job's runs apart
		require.NotContains(t, r.N2.WorkerVerbs(), "prolog", "Slurm still remembers the job's first run")
	}
	assert.Equal(t, lines(shared, shared, shared), r.Read("out"))
	r.Continue("a1")
}

func TestPromiseWithoutAPrologNoVariablePicksAPartitionsDefault(t *testing.T) {
	// A slurmd that started without the plugin runs no prolog for it.
	r := rig.Own(t, cluster.Options{NoPlugin: true})
	r.Plugstack("required gpu_cmode.so partition_default=shared:Viz,all2,al\r")
	const requeued = "export SLURM_RESTART_COUNT=1; "
	assert.Equal(t, lines(shared, shared, shared), r.Batch("sbatch -p Viz -N2 --gres gpu:1", requeued+"$Q; srun $Q"))

	spyOn(r, r.N1)
	assert.Equal(t, lines(exclusive, exclusive), r.Batch("SLURM_JOB_PARTITION=Viz sbatch -w n1 --gres gpu:1", requeued+"$Q; srun $Q"))
	assert.Empty(t, r.N1.WorkerVerbs())
	assert.Equal(t, exclusive, r.Batch("sbatch -w n1 --gres gpu:1", requeued+"SLURM_JOB_PARTITION=Viz srun $Q"))

	r.Admin(r.N2, "rm $(realpath /usr/bin/squeue)")
	out := r.Batch("sbatch -p Viz -N2 --gres gpu:1", requeued+"srun -N1 -w n2 $Q")
	assert.Contains(t, out, "n2: the partition's default mode is not set: Slurm skipped the job's prolog, and squeue is not installed")
	assert.Contains(t, out, exclusive)
}

func TestPartitionDefaultGivesWayToEveryRequest(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: "partition_default=shared:Viz"})
	r.Prints("srun -p Viz --gres gpu:1 --gpu_cmode=prohibited $Q", prohibited)
	assert.Equal(t, prohibited, r.Batch("sbatch -p Viz --gres gpu:1 --gpu_cmode=prohibited", "env -u SLURM_GPU_CMODE srun $Q"))

	job := r.Hold("alice", "job", "salloc -p Viz -w n1 --gres gpu:1 hold job")
	modesBecome(r, "SEEE", "EEEE")
	beside := "srun --overlap --gres gpu:1 --jobid " + job.Job
	weak := r.Hold("alice", "a", beside+" hold a")
	strong := r.Hold("alice", "b", beside+" --gpu_cmode=prohibited hold b")
	r.Prints(beside+" bash -c '$Q; echo $SLURM_STEP_GPU_CMODE'", prohibited, "prohibited")
	strong.Finish()
	assert.Equal(t, "SEEE", r.N1.Modes())
	weak.Finish()
	job.Finish()
}

func TestPartitionDefaultIsSilentWhereItCannotApply(t *testing.T) {
	options := sharing("shard")
	options.MIG, options.Plugin = []int{0}, "partition_default=shared:Viz"
	r := rig.Own(t, options)
	r.Prints("srun -p Viz echo ran", "ran")
	r.Prints("salloc -p Viz -w n1 --gres gpu:1 srun --gres none echo ran", "ran")
	r.Prints("srun -p Viz -w n1 --gres gpu:1 $Q", exclusive)
	mig := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
	r.Prints("srun -p Viz -w n1 --gres shard:1 $U", "GPU-n1-1, "+exclusive)
	require.Zero(t, r.N1.Calls("nvmlDeviceSetComputeMode"))

	r.N1.Faults("nvmlInit_v2 -1 error 9")
	assert.Len(t, r.Refused("srun -p Viz -w n1 --gres gpu:1 true"), 1)
	mig.Finish()
}

// The epilog plays a reset that forgets the mode. The prolog tests the GPUs that Slurm names for it.
func TestSitesPrologAndEpilogThatFollowTheManualDrainNothing(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: []string{"Prolog=/cluster/bin/prolog", "Epilog=/cluster/bin/epilog"}, Commands: map[string]string{
		"prolog": "#!/bin/sh\nCUDA_VISIBLE_DEVICES=$SLURM_JOB_GPUS /usr/bin/cuda-app >>/cluster/home/tested",
		"epilog": "#!/bin/sh\nprintf 0 >/driver/mode.$SLURM_JOB_GPUS; /usr/sbin/gpu-cmode reset || true",
	}})
	neighbour := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold a")
	assert.Equal(t, "CUDA error 46", r.N1.Root("cuda-app").Out, "a test of all GPUs would fail")
	r.Ended(r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=prohibited --wrap true"))
	assert.Equal(t, lines("GPU-n1-0 direct", "GPU-n1-1 direct"), r.Read("tested"))
	r.Prints("srun -w n1 --gres gpu:1 $Q", exclusive)
	assert.Equal(t, byte('P'), r.N1.Modes()[0])
	neighbour.Finish()
}

func TestNvidiaPathFindsADriverThatTheLoaderDoesNot(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Admin(r.N1, "mkdir -p /opt/NV; mv /usr/lib/lib{nvidia-ml,cuda}.so.1 /usr/*bin/nvidia-cuda-mps-* /opt/NV")
	const job, check = "LD_LIBRARY_PATH=/opt/NV srun -w n1 --gres gpu:1 ", "LD_LIBRARY_PATH=/opt/NV gpu-cmode check"
	assert.Contains(t, lines(r.Refused(job+"--gpu_cmode=shared $Q")...), "nvidia_path=")
	result := r.N1.Root(check)
	assert.Equal(t, 1, result.Code)
	assert.Contains(t, result.Err, "nvidia_path=")

	r.Plugstack("required gpu_cmode.so allow=shared,mps nvidia_path=/not/here:/opt/NV")
	r.Prints(job+"--gpu_cmode=shared $Q", shared)
	assert.Contains(t, r.OK(job+"--gpu_cmode=mps cuda-app"), "GPU-n1-0 server")
	assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode check && gpu-cmode reset"))

	for harm, cause := range map[string]string{
		"chmod 777 /opt":                      "/opt must be writable by root alone, but has mode 0777",
		"chmod 1777 /opt/NV":                  "/opt/NV must be writable by root alone, but has mode 1777",
		"chown bob /opt/NV/libnvidia-ml.so.1": "/opt/NV/libnvidia-ml.so.1 must be owned by root, but is owned by uid 5002",
	} {
		r.Admin(r.N1, harm)
		assert.Equal(t, []string{"n1: cannot set /dev/nvidia0 to shared: nvidia_path: " + cause}, r.Refused(job+"--gpu_cmode=shared $Q"))
		r.Admin(r.N1, "chown -R root /opt/NV; chmod 755 /opt /opt/NV")
	}
}

func TestPromiseStrictDefaultDoesNotApplyToANodeWithShards(t *testing.T) {
	options := sharing("shard")
	options.Plugin = "default=exclusive node_default=exclusive:n2"
	r := rig.Own(t, options)
	for _, node := range r.Nodes() {
		node.SetModes("SSSS")
		r.Admin(node, "gpu-cmode reset")
	}
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited $Q", prohibited)
	assert.Equal(t, "SSSS EEEE", r.N1.Modes()+" "+r.N2.Modes())
	assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode check"))
	first := r.Hold("bob", "a", "srun -w n1 --gres shard:1 cuda-app hold a")
	r.Prints("srun -w n1 --gres shard:1 cuda-app", "GPU-n1-0 direct")
	first.Finish()
	r.N1.SetModes("EEEE")
}

func TestPromiseStepWithNoGPUOfItsOwnGetsThePartitionsDefaultAfterARequeue(t *testing.T) {
	// A slurmd that started without the plugin runs no prolog for it.
	r := rig.Own(t, cluster.Options{NoPlugin: true, NoDeviceCgroup: true})
	r.Plugstack("required gpu_cmode.so partition_default=shared:Viz")
	assert.Equal(t, shared, r.Batch("sbatch -p Viz -N2 --exclusive", "SLURM_RESTART_COUNT=1 srun -N1 -n1 -w n2 $Q | uniq"))
}

func TestStepThatInheritsItsScriptsModeGivesWayAlsoWhereTheNodeHasNotedThePartitionsDefault(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: noContain.Conf, NoDeviceCgroup: true, Plugin: "partition_default=exclusive:Viz"})
	assert.Equal(t, prohibited, r.Batch("sbatch -p Viz -N2 --exclusive --gpu_cmode=shared", `
		srun="srun --overlap -N1 -n1 -w n2"
		$srun --gpu_cmode=prohibited hold a & until [ -e a.up ]; do sleep 0.1; done
		$srun $Q | uniq; touch a.go; wait`))
}
