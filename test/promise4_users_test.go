package test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseNoUserCanStopAWorkerThatHasAGPUsLock(t *testing.T) {
	forEach(t, "linuxproc cgroup", func(t *testing.T, r *rig.Rig) {
		job := allocate(r, "-w n1 --gres gpu:1")
		r.N1.Faults("nvmlDeviceSetComputeMode 0 hang 0")
		step := r.Login.Start("alice", "srun --jobid "+job+" --gpu_cmode=shared $Q")
		r.Until("the worker has the lock", func() bool { return r.N1.Calls("nvmlDeviceSetComputeMode") == 1 })
		r.OK("scancel --signal=STOP " + job + ".0")
		time.Sleep(time.Duration(cluster.Slowness()) * time.Second) // nothing shows that a signal has spared it
		r.N1.Faults()
		assert.Zero(t, r.N1.Root("gpu-cmode check --node-only").Code)
		r.OK("scancel --signal=CONT " + job + ".0")
		assert.Equal(t, shared, step.Wait().Out)
		r.OK("scancel " + job)
	})
}

func TestPromiseExportedVariablesCannotReachAnotherJobsGPU(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		victim := r.Hold("bob", "v", "srun -w n1 --gres gpu:1 hold v")
		// A loader variable that reached the worker would break it with this library.
		r.OK("cp /kit/incomplete.so libnvidia-ml.so.1")
		const forged = `export SLURM_JOB_GPUS=0,1,2,3 SLURM_STEP_GPUS=0,1,2,3 CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_GPUS_ON_NODE=4 \
			SLURM_STEP_ID=4294967291 SLURMD_NODENAME=n2 SLURM_GPU_CMODE=prohibited \
			_SLURM_SPANK_OPTION_gpu_cmode_gpu_cmode=prohibited SLURM_SPANK__SLURM_SPANK_OPTION_gpu_cmode_gpu_cmode=prohibited \
			LD_LIBRARY_PATH=$PWD LD_PRELOAD=$PWD/libnvidia-ml.so.1; `

		// Slurm's own variable counts as the option, so the step is refused if it can open a GPU.
		assert.Equal(t, r.Options.NoDeviceCgroup, r.Try(forged+"srun -w n1 true").Code != 0)
		assert.Equal(t, r.Options.NoDeviceCgroup, r.Batch(forged+"sbatch -w n1", forged+"srun true") != "")
		assert.Empty(t, changes(r.N1, "prohibited"))

		r.OK(forged + "srun -w n1 --gres gpu:1 true")
		assert.Empty(t, r.Batch(forged+"sbatch -w n1 --gres gpu:1", forged+"srun true; srun --gres none true"))
		assert.Equal(t, []string{"GPU-n1-1", "GPU-n1-1"}, changes(r.N1, "prohibited"))
		victim.Finish()
	})
}

// Here a GPU's device number, NVML index and position in gres.conf all differ.
var scrambled = cluster.Options{
	Devices:  []int{5, 0, 7, 2},
	GresConf: "Name=gpu File=/dev/nvidia7\nName=gpu File=/dev/nvidia2\nName=gpu File=/dev/nvidia0\nName=gpu File=/dev/nvidia5",
}

func TestPromiseTaskInADeviceCgroupGetsTheGPUItSees(t *testing.T) {
	r := rig.Own(t, scrambled)
	r.N2.ListDeniedGPUs()
	for _, node := range r.Nodes() {
		other := r.Hold("bob", node.Name, "srun -w "+node.Name+" --gres gpu:1 bash -c 'hold "+node.Name+"; $U'")
		seen := strings.Split(r.OK("srun -w "+node.Name+" --gres gpu:2 --gpu_cmode=shared $U"), "\n")
		require.Len(t, seen, 2)
		var want []string
		for _, uuid := range changes(node, "shared") {
			want = append(want, uuid+", "+shared)
		}
		assert.ElementsMatch(t, want, seen)
		uuid, mode, _ := strings.Cut(other.Finish().Out, ", ")
		assert.Equal(t, exclusive, mode)
		assert.NotContains(t, changes(node, "shared"), uuid)
	}
}

func TestPromiseTasksNeverTouchTheJobsOtherGPUs(t *testing.T) {
	tasks := 32
	if cluster.CgroupV2() && cluster.Slurm() <= 2302 {
		tasks = 4 // before 23.02.4, Slurm cannot load the device filter for so many GPUs
	}
	gpus := tasks + 4
	r := rig.Own(t, cluster.Options{Devices: cluster.Numbered(gpus)})
	job := r.Hold("alice", "a", fmt.Sprintf("salloc -w n1 -n 33 --gres gpu:%d srun -n1 --overlap --gres gpu:%[1]d hold a", gpus))
	step := "srun --overlap --jobid " + job.Job

	seen := strings.Split(r.OK(step+fmt.Sprint(" -n ", tasks)+" --gpus-per-task=1 --gpu_cmode=shared $U"), "\n")
	var want, uuids []string
	for device := range tasks {
		uuids = append(uuids, cluster.UUID("n1", device))
		want = append(want, uuids[device]+", "+shared)
	}
	assert.ElementsMatch(t, want, seen)
	assert.ElementsMatch(t, uuids, changes(r.N1, "shared"))

	seen = strings.Split(r.OK(step+" -n 32 --gres gpu:1 --gpu_cmode=prohibited $U"), "\n")
	require.Len(t, changes(r.N1, "prohibited"), 1)
	require.Len(t, seen, 32)
	for _, line := range seen {
		assert.Equal(t, changes(r.N1, "prohibited")[0]+", "+prohibited, line)
	}
	job.Finish()
}

func TestPromiseSharedGPUIsNeverChanged(t *testing.T) {
	t.Parallel()
	for kind, marker := range map[string]string{"shard": "SLURM_SHARDS_ON_NODE", "mps": "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"} {
		t.Run(kind, func(t *testing.T) {
			r := rig.Own(t, sharing(kind))
			part := fmt.Sprintf(" -w n1 --gres %s:10 ", kind)
			refusal := []string{"n1: cannot set /dev/nvidia0 to shared: other jobs may share it (" + marker +
				" is set), so it stays exclusive: ask for a whole GPU"}
			assert.Equal(t, refusal, r.Refused(marker+"= srun"+part+"--gpu_cmode=shared $Q"))
			assert.Equal(t, refusal, rig.Messages(r.Batch("sbatch"+part+"--gpu_cmode=shared", "$Q")))
			r.Prints("srun"+part+"--gpu_cmode=exclusive $Q", exclusive)
			assert.Equal(t, refusal, r.Refused("salloc"+part+"--gpu_cmode=shared env -u SLURM_GPU_CMODE srun $Q"))
			assert.Zero(t, r.N1.Calls("nvmlDeviceSetComputeMode"))
			assert.Contains(t, r.N1.Log(), "no job-wide mode, since this node may have shard or mps")

			r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q", shared)
		})
	}
}

func TestUsersCanNeitherWriteNorLockTheClaims(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	out := r.OK(`umask 0; srun -w n1 --gres gpu:1 --gpu_cmode=shared bash -c 'cd /run; stat -c "%U %a" gpu_cmode
		for try in "touch gpu_cmode/x" "cat gpu_cmode/gpu0" "flock -n gpu_cmode/gpu0.lock true" "flock -n gpu_cmode true" "mv gpu_cmode x"
		do $try 2>&1 | grep -c "Permission denied"; done'`)
	assert.Equal(t, lines("root 700", "1", "1", "1", "1", "1"), out)
	assert.Empty(t, r.Admin(r.N1, "find /run/gpu_cmode ! -user root -o -perm /077"))
}

func TestUnsafeStateDirectoryIsNeverUsed(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	for setUp, cause := range map[string]string{
		"install -dm 700 -o bob gpu_cmode":  "must be owned by root, but is owned by uid 5002",
		"install -dm 777 gpu_cmode":         "must have mode 0700, but has 0777",
		"mkdir -m 700 x; ln -s x gpu_cmode": "must be a directory, not a link or a file",
	} {
		r.Admin(r.N1, "cd /run; "+setUp)
		assert.Equal(t, []string{"n1: cannot set the GPUs to shared: /run/gpu_cmode " + cause + ": once no job uses a GPU, remove it and run gpu-cmode reset"},
			rig.Messages(r.Batch("sbatch -w n1 --gres gpu:1 --gpu_cmode=shared", "$Q")))
		assert.Contains(t, r.N1.Root("gpu-cmode check").Err, cause)
		assert.Empty(t, r.Admin(r.N1, "ls -A /run/gpu_cmode/ && rm -r /run/gpu_cmode"))
	}
}
