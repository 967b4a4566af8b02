package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseBrokenDriverLibraryFailsOnlyTheJobThatAsked(t *testing.T) {
	underBothKeywords(t, func(_ *testing.T, r faultRig) {
		defer r.Admin(r.N1, "cp /kit/libnvidia-ml.so.1 /usr/lib")
		r.Admin(r.N1, "rm /usr/lib/libnvidia-ml.so.1")
		r.allFail("n1: cannot set /dev/nvidia0 to shared: no NVIDIA driver: " +
			"libnvidia-ml.so.1: cannot open shared object file: No such file or directory; " +
			"if it is installed elsewhere, give its directory as nvidia_path= in plugstack.conf")
		r.Admin(r.N1, "cp /kit/incomplete.so /usr/lib/libnvidia-ml.so.1")
		r.allFail("n1: cannot set /dev/nvidia0 to shared: libnvidia-ml.so.1 lacks nvmlDeviceSetComputeMode: update the NVIDIA driver")
	})
}

func TestPromiseErrorOnSecondGPUPutsTheFirstBack(t *testing.T) {
	underBothKeywords(t, func(t *testing.T, r faultRig) {
		r.N1.Faults("nvmlDeviceSetComputeMode 1 error 15")
		r.allFail("n1: cannot set /dev/nvidia1 to shared: nvmlDeviceSetComputeMode: GPU is lost")
		r.AllEnded()
		assert.Equal(t, 9+2, r.N1.Calls("nvmlDeviceSetComputeMode"),
			"the step, the job-wide claim and the script: each sets, fails once and puts back; and each job's epilog tries the second GPU")
		repairDriver(r.Rig)
	})
}

func TestPromiseHungDriverFailsTheJobAtTheDeadline(t *testing.T) {
	underBothKeywords(t, func(_ *testing.T, r faultRig) {
		r.args("timeout=" + timeout)
		r.N1.Faults("nvmlDeviceSetComputeMode 1 hang 0")
		r.allFail("n1: cannot set /dev/nvidia1 to shared: the driver did not answer within " + timeout)
		repairDriver(r.Rig)
	})
}

func TestPromiseOnlyTheLostGPUFails(t *testing.T) {
	r := rig.Own(t, cluster.Options{Devices: []int{2, 3, 0, 1}, NoDeviceCgroup: true})
	for name, killWorker := range map[string]bool{"a": false, "b": true} {
		job := r.Hold("alice", name, "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold "+name)
		if killWorker {
			kill(r, r.N1.Workers()...)
		}
		r.N1.Faults("* 1 error 15")
		lookups := r.N1.Calls("nvmlDeviceGetHandle")
		assert.Empty(t, rig.Messages(job.Finish().Err))
		assert.Equal(t, "EEEE", r.N1.Modes())
		assert.Equal(t, lookups+1, r.N1.Calls("nvmlDeviceGetHandle"), "the restore asks for no other GPU")
	}
	assert.Len(t, r.Refused("srun -w n1 --gres gpu:4 --gpu_cmode=shared true"), 1)
	r.N1.SetModes("SEES")
	for _, command := range []string{"status", "reset"} {
		result := r.N1.Root("gpu-cmode " + command)
		assert.Equal(t, []string{"GPU at index 3: nvmlDeviceGetHandleByIndex: GPU is lost"}, rig.Messages(result.Err))
		assert.Contains(t, result.Out, "GPU-n1-3")
	}
}

func TestLostGPUFailsOnlyTheTaskThatHasIt(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so timeout=" + timeout)
	for _, fault := range []string{"* 1 error 15", "* 1 hang 0", "nvmlDeviceSetComputeMode 1 hang 0"} {
		r.N1.Faults(fault)
		result := r.Try("srun -w n1 -n3 --gpus-per-task=1 --gpu_cmode=shared $Q")
		assert.Equal(t, lines(shared, shared), result.Out, fault)
		assert.Len(t, rig.Messages(result.Err), 1, result.Err)
		assert.Equal(t, "EEEE", r.N1.Modes())
	}
	repairDriver(r)
}
