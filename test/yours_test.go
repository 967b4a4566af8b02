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

func forEachFencing(t *testing.T, options cluster.Options, test func(t *testing.T, r *rig.Rig)) {
	t.Parallel()
	t.Run("fenced", func(t *testing.T) { test(t, rig.Own(t, options)) })
	t.Run("unfenced", func(t *testing.T) {
		options := options
		options.Unfenced = true
		test(t, rig.Own(t, options))
	})
}

// changes returns the GPUs that slurmd's log shows were put into a mode, with repeats.
func changes(node *cluster.Host, mode string) (uuids []string) {
	for _, message := range rig.Messages(node.Log()) {
		if _, gpu, ok := strings.Cut(message, ": GPU-"); ok && strings.HasSuffix(message, "-> "+mode) {
			uuids = append(uuids, "GPU-"+strings.Fields(gpu)[0])
		}
	}
	return uuids
}

func TestPromiseFenceIsReal(t *testing.T) {
	r := rig.Usual(t)
	r.Prints(`srun --gres gpu:1 bash -c 'cat /dev/nvidia0 /dev/nvidia1 2>&1; true'`,
		"cat: /dev/nvidia0: No such device or address", "cat: /dev/nvidia1: Operation not permitted")
}

func TestPromiseExportedVariablesCannotReachAnotherJobsGPU(t *testing.T) {
	forEachFencing(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		victim := r.Hold("bob", "v", "srun -w n1 --gres gpu:1 hold v")
		// A loader variable that reached the worker would break it with this library.
		r.OK("cp /kit/incomplete.so libnvidia-ml.so.1")
		const forged = `export SLURM_JOB_GPUS=0,1,2,3 SLURM_STEP_GPUS=0,1,2,3 CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_GPUS_ON_NODE=4 \
			SLURM_STEP_ID=4294967291 SLURMD_NODENAME=n2 SLURM_GPU_CMODE=prohibited \
			_SLURM_SPANK_OPTION_gpu_cmode_gpu_cmode=prohibited SLURM_SPANK__SLURM_SPANK_OPTION_gpu_cmode_gpu_cmode=prohibited \
			LD_LIBRARY_PATH=$PWD LD_PRELOAD=$PWD/libnvidia-ml.so.1; `

		// Slurm's own variable counts as the option, so the step is refused if it can open a GPU.
		assert.Equal(t, r.Options.Unfenced, r.Try(forged+"srun -w n1 true").Code != 0)
		assert.Equal(t, r.Options.Unfenced, r.Batch(forged+"sbatch -w n1", forged+"srun true") != "")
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

func TestPromiseFencedTaskGetsTheGPUItSees(t *testing.T) {
	r := rig.Own(t, scrambled)
	r.N2.ListFencedGPUs()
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
		tasks = 4 // before 23.02.4, Slurm cannot load the fence for so many GPUs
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

func sharing(kind string) cluster.Options {
	return cluster.Options{
		Gres:     "gpu:a:4," + kind + ":400",
		GresConf: "Name=gpu Type=a File=/dev/nvidia[0-3]\nName=" + kind + " Count=400",
		Conf:     []string{"GresTypes=gpu," + kind},
	}
}

func untypedShards() cluster.Options {
	options := sharing("shard")
	options.Gres, options.GresConf = "gpu:4,shard:400", strings.Replace(options.GresConf, " Type=a", "", 1)
	return options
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

func TestUsersCanNeitherWriteNorLockTheClaims(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	out := r.OK(`umask 0; srun -w n1 --gres gpu:1 --gpu_cmode=shared bash -c 'cd /run; stat -c "%U %a" gpu_cmode
		for try in "touch gpu_cmode/x" "cat gpu_cmode/gpu0" "flock -n gpu_cmode/gpu0.lock true" "flock -n gpu_cmode true" "mv gpu_cmode x"
		do $try 2>&1 | grep -c "Permission denied"; done'`)
	assert.Equal(t, lines("root 700", "1", "1", "1", "1", "1"), out)
	assert.Empty(t, r.Admin(r.N1, "find /run/gpu_cmode ! -user root -o -perm /077"))
}

func TestUnsafeStateFolderIsNeverUsed(t *testing.T) {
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
