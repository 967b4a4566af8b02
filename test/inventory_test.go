package test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// These tests are about nodes on which slurm.conf, gres.conf, /dev and the driver do not simply agree.

func needSlurm(t *testing.T, version int, feature string) {
	if cluster.Available() == nil && cluster.Slurm() < version {
		t.Skipf("%s needs Slurm %d.%02d", feature, version/100, version%100)
	}
}

func needDelayedCgroupConf(t *testing.T) {
	if cluster.Available() == nil && !cluster.DelaysCgroupConf() {
		t.Skip("this Slurm follows a change of cgroup.conf at once")
	}
}

func TestPromiseCardThatHasGoneMakesNoOtherJobsGPUChange(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"no ConstrainDevices", "it is not in force", "a dynamic node"} {
		t.Run(name, func(t *testing.T) {
			if name == "it is not in force" {
				needDelayedCgroupConf(t)
			}
			r := rig.Own(t, cluster.Options{Unfenced: true, Dynamic: name == "a dynamic node"})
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
	options.Unfenced = true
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
	r := rig.Own(t, cluster.Options{Devices: []int{2, 0, 3, 1}, Unfenced: true, GresConf: "AutoDetect=nvidia\nName=gpu Count=4 Flags=env_uuid"})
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
	forEachFencing(t, options, func(t *testing.T, r *rig.Rig) {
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

func TestEmptyGresCancelsThatOfTheDefaultLine(t *testing.T) {
	r := rig.Own(t, cluster.Options{
		Conf: []string{"NodeName=DEFAULT Gres=gpu:4"}, N2: &cluster.Cards{Gres: `""`}, GresConf: "NodeName=n1 Name=gpu File=/dev/nvidia[0-3]",
	})
	r.Prints("sinfo -hNp all -o %G", "gpu:4", "(null)")
	r.Admin(r.N2, "rm /usr/lib/libnvidia-ml.so.1; gpu-cmode check && SLURMD_NODENAME=n2 /kit/gpu-cmode-health")
	assert.Equal(t, "idle idle", r.NodeStates())
}

func TestPromiseNodeWhoseSlurmConfCannotBeReadChangesOnlyInsideADeviceCgroup(t *testing.T) {
	options := cluster.Options{Conf: []string{"Include /etc/slurm/more.conf"}, Files: map[string]string{"more.conf": ""}}
	forEachFencing(t, options, func(t *testing.T, r *rig.Rig) {
		// slurmstepd has read the file by the time of this hook, and the worker has not.
		r.Plugstack("required /kit/picky.so user_init:all:hold\nrequired gpu_cmode.so")
		step := r.Login.Start("alice", "srun -w n1 --gres gpu:1 --gpu_cmode=shared cuda-modes")
		r.Until("the step has begun", func() bool { return r.N1.Root("pgrep -f '^slurmstepd: .[0-9]+\\.0'").Code == 0 })
		r.Admin(r.N1, "mv /etc/slurm/more.conf /etc/slurm/away")
		r.Continue("picky")
		result := step.Wait()
		r.Admin(r.N1, "mv /etc/slurm/away /etc/slurm/more.conf")
		if r.Options.Unfenced {
			assert.Contains(t, result.Err, "cannot read slurm.conf")
			assert.Empty(t, r.N1.Changes())
		} else {
			assert.Equal(t, "modes shared", result.Out, result)
		}
	})
}

func TestCheckFailsWhereAMissingCommandLosesTheJobWideMode(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"squeue", "scontrol"} {
		t.Run(command, func(t *testing.T) {
			r := rig.Own(t, twoTypes("contain", false))
			// Root's PATH still has the command, but a worker has no PATH.
			r.Admin(r.N1, fmt.Sprintf("mkdir /root/bin; cp /usr/bin/%s /root/bin; rm $(realpath /usr/bin/%[1]s)", command))
			result := r.N1.Root("PATH=/root/bin:$PATH gpu-cmode check")
			assert.Equal(t, 1, result.Code)
			assert.Contains(t, result.Err, command+" is not installed, so no job gets its job-wide mode")
			assert.Zero(t, r.N1.Root("gpu-cmode check --node-only").Code)

			r.Admin(r.N1, "mv /root/bin/* /usr/local/bin; gpu-cmode check")
			job := allocate(r, "-w n1 --gres gpu:a:1 --gpu_cmode=shared")
			modesBecome(r, "SEEE", "EEEE")
			r.OK("scancel " + job)
		})
	}
}
