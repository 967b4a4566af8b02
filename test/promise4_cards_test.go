package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// These tests are about nodes on which slurm.conf, gres.conf, /dev and the driver do not simply agree.

func TestPromiseCardThatHasGoneMakesNoOtherJobsGPUChange(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"no ConstrainDevices", "it is not in force", "a dynamic node"} {
		t.Run(name, func(t *testing.T) {
			if name == "it is not in force" {
				needDelayedCgroupConf(t)
			}
			r := rig.Own(t, cluster.Options{NoDeviceCgroup: true, Dynamic: name == "a dynamic node"})
			if name == "it is not in force" {
				r.WriteConstrainDevices()
			}
			r.N2.RemoveCard(1)
			neighbour := r.Hold("bob", "a", "srun -w n2 --gres gpu:1 hold a")
			assert.Len(t, r.Refused("srun -w n2 --gres gpu:3 --gpu_cmode=prohibited true"), 1)
			assert.Len(t, rig.Messages(r.Batch("sbatch -w n2 --gres gpu:3 --gpu_cmode=prohibited", "true")), 1)
			assert.Empty(t, r.N2.Changes())
			if name != "it is not in force" {
				r.Prints("srun -w n2 --gres gpu:2 --gpu_cmode=shared cuda-modes -v", "direct GPU-n2-2=shared GPU-n2-3=shared")
			}
			neighbour.Finish()
		})
	}
}

func TestPromiseConstrainDevicesThatIsNotInForcePointsNoJobAtOtherGPUs(t *testing.T) {
	needDelayedCgroupConf(t)
	options := withDisplay
	options.NoDeviceCgroup = true
	r := rig.Own(t, options)
	r.WriteConstrainDevices()
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=exclusive printenv CUDA_VISIBLE_DEVICES", "0")
	assert.Contains(t, lines(r.Refused("srun -w n1 --gres gpu:1 --gpu_cmode=shared true")...), "the step can open other jobs' GPUs")
	r.Prints("srun -w n1 --gres gpu:3 --gpu_cmode=shared cuda-modes -v", "direct GPU-n1-0=shared GPU-n1-1=shared GPU-n1-3=shared")

	// The extern step can open every GPU too, but repairs only its job's.
	r.N1.SetModes("SSSS")
	old := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
	r.Admin(r.N1, "gpu-cmode reset")
	r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
	assert.Equal(t, "SESS", r.N1.Modes())
	old.Finish()
	r.AllEnded()
	r.N1.SetModes("EEEE")
}

func TestPromiseDisplayCardUnderAutoDetectIsLeftAlone(t *testing.T) {
	needSlurm(t, 2411, "AutoDetect=nvidia")
	t.Parallel()
	t.Run("with File=", func(t *testing.T) {
		r := rig.Own(t, cluster.Options{Gres: "gpu:3", GresConf: "AutoDetect=nvidia\nName=gpu File=/dev/nvidia[1-3]"})
		r.N1.SetModes("SSEE")
		assert.Empty(t, r.Admin(r.N1, "gpu-cmode reset >/dev/null; gpu-cmode check"))
		assert.Equal(t, "SEEE", r.N1.Modes())
		r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited cuda-modes -v", "direct GPU-n1-1=prohibited")
		r.N1.SetModes("EEEE")
	})
	t.Run("without", func(t *testing.T) {
		r := rig.Own(t, cluster.Options{Gres: "gpu:3", GresConf: "AutoDetect=nvidia"})
		const advice = "gres.conf must name the cards for jobs with File="
		assert.Contains(t, lines(r.Refused("srun -w n1 --gres gpu:1 --gpu_cmode=shared true")...), advice)
		assert.Contains(t, r.N1.Root("gpu-cmode check").Err, advice)
	})
}

func TestPromiseUnderEnvUUIDTheCardThatSlurmNamesGetsTheMode(t *testing.T) {
	needSlurm(t, 2605, "Flags=env_uuid")
	r := rig.Own(t, cluster.Options{Devices: []int{2, 0, 3, 1}, NoDeviceCgroup: true, GresConf: "AutoDetect=nvidia\nName=gpu Count=4 Flags=env_uuid"})
	assert.Zero(t, r.N1.Root("gpu-cmode check").Code)
	neighbour := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=shared cuda-modes -v", "direct GPU-n1-1=shared")
	job := allocate(r, "-w n1 --gres gpu:1 --gpu_cmode=prohibited")
	modesBecome(r, "EPEE", "EEEE")
	r.OK("CUDA_VISIBLE_DEVICES=0 srun --jobid " + job + " --gres none --gpu_cmode=shared true; scancel " + job)
	assert.Equal(t, []int{1}, r.N1.ChangedDevices())
	neighbour.Finish()
}

func TestPromiseRequestIsRefusedWhereGresConfNamesNoDevice(t *testing.T) {
	options := cluster.Options{GresConf: "Name=gpu File=/opt/gpu[0-3]", Prepare: "touch /opt/gpu{0..3}"}
	withAndWithoutDeviceCgroup(t, options, func(t *testing.T, r *rig.Rig) {
		const cause = "gres.conf gives the node's GPUs no device files"
		for _, job := range []string{
			"srun -w n1 --gres gpu:1 --gpu_cmode=shared",
			"SLURM_GPU_CMODE=shared srun -w n1 --gres gpu:1",
			"salloc -w n1 --gres gpu:1 --gpu_cmode=shared srun",
			"SLURM_STEP_GPUS=1,2 srun -w n1 --gres gpu:1 --gpu_cmode=prohibited",
		} {
			assert.Contains(t, lines(r.Refused(job+" cuda-modes")...), cause, job)
		}
		assert.Contains(t, r.N1.Root("gpu-cmode check").Err, cause)
		assert.Empty(t, r.N1.Changes())
		r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=exclusive echo ran; SLURM_GPU_CMODE=shared srun -w n1 echo ran", "ran", "ran")
	})
}

func TestPromiseNodeWhoseSlurmConfCannotBeReadChangesOnlyInsideADeviceCgroup(t *testing.T) {
	options := cluster.Options{Conf: []string{"Include /etc/slurm/more.conf"}, Files: map[string]string{"more.conf": ""}}
	withAndWithoutDeviceCgroup(t, options, func(t *testing.T, r *rig.Rig) {
		// slurmstepd has read the file by the time of this hook, and the worker has not.
		r.Plugstack("required /kit/picky.so user_init:all:hold\nrequired gpu_cmode.so")
		step := r.Login.Start("alice", "srun -w n1 --gres gpu:1 --gpu_cmode=shared cuda-modes")
		r.Until("the step has begun", func() bool { return r.N1.Root("pgrep -f '^slurmstepd: .[0-9]+\\.0'").Code == 0 })
		r.Admin(r.N1, "mv /etc/slurm/more.conf /etc/slurm/away")
		r.Continue("picky")
		result := step.Wait()
		r.Admin(r.N1, "mv /etc/slurm/away /etc/slurm/more.conf")
		if r.Options.NoDeviceCgroup {
			assert.Contains(t, result.Err, "cannot read slurm.conf")
			assert.Empty(t, r.N1.Changes())
		} else {
			assert.Equal(t, "modes shared", result.Out, result)
		}
	})
}

// gres.conf names more GPUs than Gres= counts, so this is no display card.
func TestPromiseNoShapeOfStepChangesAGPUThatSlurmLeftOut(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]cluster.Options{
		"device cgroup":    {Gres: "gpu:3", GresConf: "Name=gpu File=/dev/nvidia[0-3]"},
		"no device cgroup": {Gres: "gpu:3", GresConf: "Name=gpu File=/dev/nvidia[0-3]", NoDeviceCgroup: true},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, options)
			for _, shape := range []string{
				"--gres gpu:1", "-n2 --gpus-per-task=1", "--gres gpu:3", "-n2 --gres gpu:2 --gpu-bind=map_gpu:0,0",
			} {
				assert.Contains(t, lines(r.Refused("srun -w n1 "+shape+" --gpu_cmode=prohibited $Q")...), "to prohibited: "+
					"the node has 4 GPUs, but Slurm knows 3, so it stays exclusive: gres.conf must list every GPU of the node, and Gres= must count them", shape)
			}
			assert.Zero(t, r.N1.Calls("nvmlDeviceSetComputeMode"))
		})
	}
}

func TestDynamicNodeChangesNoGPUThatSlurmLeftOut(t *testing.T) {
	r := rig.Own(t, cluster.Options{Gres: "gpu:3", GresConf: "Name=gpu File=/dev/nvidia[1-3]", Dynamic: true})
	shapes := []string{"--gres gpu:1", "-n2 --gpus-per-task=1", "--gres gpu:3"}
	if !cluster.CgroupV2() {
		shapes = append(shapes, "-n2 --gres gpu:2 --gpu-bind=map_gpu:0,0")
	}
	for _, shape := range shapes {
		assert.Contains(t, lines(r.Refused("srun -w n2 "+shape+" --gpu_cmode=prohibited $Q")...), "gres.conf must list every GPU of the node", shape)
	}
	assert.Zero(t, r.N2.Calls("nvmlDeviceSetComputeMode"))
}

func TestDeviceFileWithoutAGPUDoesNotCount(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		r.Admin(r.N1, "mknod -m 666 /dev/nvidia7 c $(stat -c %Hr /dev/nvidia0) 7")
		for shape, modes := range map[string]string{"--gres gpu:1": "SEEE", "-n2 --gpus-per-task=1": "SSEE", "--gres gpu:4": "SSSS"} {
			job := r.Hold("alice", modes, "srun -w n1 "+shape+" --gpu_cmode=shared hold "+modes)
			assert.Equal(t, modes, r.N1.Modes())
			assert.Empty(t, rig.Messages(job.Finish().Err))
		}
		// But a GPU that Slurm gave, and that the driver has lost sight of, does.
		r.Admin(r.N1, "sed -i '$d' /driver/gpus")
		assert.Len(t, r.Refused("srun -w n1 --gres gpu:4 --gpu_cmode=shared true"), 1)
	})
}

func TestInheritedMarkerOfSharingDoesNotRefuseAWholeGPU(t *testing.T) {
	r := rig.Own(t, sharing("shard"))
	const ask = " -w n1 --gres gpu:1 --gpu_cmode=shared "
	r.Batch("sbatch -w n2 --gres shard:1", "sbatch -o inner"+ask+"--wrap '$Q; srun $Q'")
	r.AllEnded()
	assert.Equal(t, lines(shared, shared), r.Read("inner"))
	r.Prints("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25 srun"+ask+"bash -c '$Q; echo $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE'", shared, "25")
	r.Prints("SLURM_SHARDS_ON_NODE=1 SLURM_GPU_CMODE=shared salloc -w n1 --gres gpu:1 srun $Q", shared)

	// A slurm.conf of the user's own, without shards, does not make a shard a whole GPU.
	sets := r.N1.Calls("nvmlDeviceSetComputeMode")
	r.OK("cp -rL /etc/slurm etc; sed -i 's/,shard:400//' etc/slurm.conf")
	for _, submit := range []string{"srun", "salloc -w n1 --gres shard:10 srun"} {
		require.Len(t, r.Refused("SLURM_CONF=$PWD/etc/slurm.conf "+submit+" -w n1 --gres shard:10 --gpu_cmode=shared $Q"), 1)
	}
	assert.Equal(t, sets, r.N1.Calls("nvmlDeviceSetComputeMode"))
}

func TestShareOfGresMPSWithNoGPUOfItsOwnIsRefused(t *testing.T) {
	r := rig.Own(t, cluster.Options{
		Gres: "gpu:4,mps:400", GresConf: "Name=gpu File=/dev/nvidia[0-3]\nName=mps Count=400", Conf: []string{"GresTypes=gpu,mps,shard"},
	})
	assert.Contains(t, lines(r.Refused("srun -w n1 --gres mps:10 --gpu_cmode=shared $Q")...), "other jobs may share it")
	assert.Zero(t, r.N1.Calls("nvmlDeviceSetComputeMode"))
}

func TestAnotherVendorsGPUsAreSharedAndNothingElse(t *testing.T) {
	const render = "mkdir /dev/dri; for n in 128 129; do mknod -m 666 /dev/dri/renderD$n c 61 $n; done; mknod -m 666 /dev/kfd c 62 0"
	r := rig.Own(t, cluster.Options{
		Gres: "gpu:2", Devices: []int{0, 1}, Commands: map[string]string{"slurmd": "#!/bin/bash\n" + render + "\nexec /usr/sbin/slurmd \"$@\""},
		GresConf: "NodeName=n1 Name=gpu File=/dev/nvidia[0-1]\nNodeName=n2 Name=gpu File=/dev/dri/renderD[128-129]",
	})
	r.Admin(r.N2, "rm /dev/nvidia? /usr/lib/libnvidia-ml.so.1")
	r.Plugstack("required gpu_cmode.so partition_default=shared:Viz")
	r.Prints("srun -w n2 -n2 --gres gpu:1 --gpu_cmode=shared printenv SLURM_STEP_GPU_CMODE", "shared", "shared")
	assert.Equal(t, []string{"n2: cannot set the GPUs to exclusive: they are not NVIDIA's, and have no compute modes: ask for shared, or for no mode"},
		r.Refused("srun -w n2 --gres gpu:1 --gpu_cmode=exclusive echo ran"))
	r.Prints("srun -p Viz -w n2 --gres gpu:1 echo ran", "ran")
	assert.Equal(t, cluster.Result{Err: "gpu_cmode: warning: n2 refuses a request for exclusive: they are not NVIDIA's, and have no compute modes"},
		r.N2.Root("PATH=/usr/sbin:/usr/bin; gpu-cmode check && gpu-cmode reset"))

	// An NVIDIA node has such files too. With a broken driver, its jobs still fail.
	r.N1.Faults("nvmlInit_v2 -1 error 9")
	assert.Len(t, r.Refused("srun -w n1 --gres gpu:1 --gpu_cmode=shared true"), 1)
	r.Admin(r.N1, "rm /dev/nvidia?; cd /sys/bus/pci/devices; mkdir card; echo 0x10de >card/vendor; echo 0x030200 >card/class")
	assert.Contains(t, lines(r.Refused("srun -w n1 --gres gpu:1 --gpu_cmode=shared true")...), "is the NVIDIA driver loaded?")
	assert.Equal(t, 1, r.N1.Root("gpu-cmode check").Code)
}
