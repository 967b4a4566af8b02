package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestStatusShowsHoldersAndMarksWrongModes(t *testing.T) {
	r := rig.Own(t, cluster.Options{Devices: []int{2, 0, 1}, MIG: []int{2}})
	holdScript(t, r, "")
	r.N1.SetModes("PSE")
	assert.Equal(t, lines(
		"GPU           UUID      MODE                            HELD BY",
		"/dev/nvidia0  GPU-n1-0  prohibited                      job 1 step 0 (alice), job 1 step batch (alice), job 1 step extern (alice)",
		"/dev/nvidia1  GPU-n1-1  shared (! should be exclusive)  -",
		"/dev/nvidia2  GPU-n1-2  none (MIG)                      -",
	), r.Admin(r.N1, "gpu-cmode status"))
	assert.JSONEq(t, `{"gpus": [
		{"device": "/dev/nvidia0", "uuid": "GPU-n1-0", "mig": false, "mode": "prohibited", "expected": "prohibited", "due": false, "ok": true, "error": "", "mps": null,
		 "holders": [{"job": 1, "step": "0", "user": "alice", "mode": "prohibited"}, {"job": 1, "step": "batch", "user": "alice", "mode": "shared"},
		             {"job": 1, "step": "extern", "user": "alice", "mode": "shared"}]},
		{"device": "/dev/nvidia1", "uuid": "GPU-n1-1", "mig": false, "mode": "shared", "expected": "exclusive", "due": false, "ok": false, "error": "", "mps": null, "holders": []},
		{"device": "/dev/nvidia2", "uuid": "GPU-n1-2", "mig": true, "mode": "", "expected": "", "due": false, "ok": true, "error": "", "mps": null, "holders": []}
	]}`, r.Admin(r.N1, "gpu-cmode status --json"))
	r.N1.SetModes("PEE")
	r.Continue("a")
}

func TestResetGivesAHeldGPUItsHoldersMode(t *testing.T) {
	r := rig.Usual(t)
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold a")
	r.N1.SetModes("SSEP")
	const waits = "reset: GPU-n1-1 (/dev/nvidia1): stays shared for the jobs that run now, and is exclusive for later ones"
	assert.Equal(t, lines(
		"reset: GPU-n1-0 (/dev/nvidia0): shared -> prohibited",
		waits,
		"reset: GPU-n1-3 (/dev/nvidia3): prohibited -> exclusive",
	), r.Admin(r.N1, "gpu-cmode reset | sort"))
	assert.Equal(t, "PSEE", r.N1.Modes())
	assert.Equal(t, waits, r.Admin(r.N1, "gpu-cmode reset"))
	job.Finish()
}

func TestResetUnderDefaultPreviousOnlyMends(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so default=previous")
	job := failRestore(t, r, "error 999")
	r.N1.Faults()
	r.N1.SetModes("PSSP")
	assert.Equal(t, "end of job "+job+" step 0 (alice): GPU-n1-0 (/dev/nvidia0): prohibited -> exclusive", r.Admin(r.N1, "gpu-cmode reset"))
	assert.Equal(t, "ESSP", r.N1.Modes())
	r.N1.SetModes("EEEE")
}

func TestCommandFindsPlugstackAsSlurmDoes(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Admin(r.N1, `mkdir -p /site/d && cd /site && cp /etc/slurm/* . && echo 'Include more.conf' >>slurm.conf &&
		echo 'plugstackconfig = /site/stack' >more.conf && printf '# site\n\ninclude\td/*.conf # all\n' >stack &&
		printf '#required gpu_cmode.so\r\n\toptional\tgpu_cmode.so  default=Shared\r\n' >d/a.conf`)
	for _, command := range []string{"SLURM_CONF=/site/slurm.conf gpu-cmode reset", "gpu-cmode reset --plugstack /site/stack", "gpu-cmode --plugstack=/site/d/a.conf reset"} {
		r.Admin(r.N1, command)
		assert.Equal(t, "SSSS", r.N1.Modes(), command)
		r.Admin(r.N1, "gpu-cmode reset")
	}
}

func TestHungDriverCannotHangTheCommand(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so default=exclusive timeout=" + timeout)
	for _, fault := range []string{"nvmlInit_v2 -1 hang 0", "nvmlDeviceGetComputeMode 1 hang 0"} {
		r.N1.Faults(fault)
		r.N1.SetModes("EEES")
		for _, command := range []string{"status", "check", "reset"} {
			result := r.N1.Root("gpu-cmode " + command)
			assert.Equal(t, 1, result.Code, command)
			assert.Contains(t, result.Err, "the driver did not answer within "+timeout, command)
		}
	}
	assert.Equal(t, "EEEE", r.N1.Modes(), "a GPU that hangs does not keep the others from being reset")
}

func TestCommandSaysThatItIsInsideAJob(t *testing.T) {
	r := rig.Usual(t)
	for _, command := range []string{"check", "status", "reset"} {
		for _, user := range []string{"alice", "root"} {
			r.Settled()
			result := r.Login.Start(user, "srun -w n1 gpu-cmode "+command).Wait()
			assert.Equal(t, []string{command + " is running inside a job, which hides the GPUs that are not its own: run it as root on the node, outside any job"}, rig.Messages(result.Err), result)
			assert.Equal(t, cluster.Result{Err: result.Err, Code: 1}, result)
		}
	}
	assert.Contains(t, r.Try("srun --gres gpu:4 gpu-cmode check").Err, "warning: check is running inside a job")
	assert.Zero(t, r.Try("srun --gres gpu:1 gpu-cmode check --node-only").Code, "no health check drains a node for it")
	assert.Equal(t, cluster.Result{}, r.N1.Root("SLURM_JOB_ID=7 gpu-cmode check"), "as in a site's prolog")
}

func TestCommandLineMistakes(t *testing.T) {
	r := rig.Usual(t)
	for _, args := range []string{"", "stauts", "reset now", "check --json", "reset --config-only", "check --node-only --config-only", "status --frob"} {
		result := r.N1.Root("gpu-cmode " + args)
		assert.Equal(t, 2, result.Code, args)
		assert.Empty(t, result.Out)
		assert.Len(t, rig.Messages(result.Err), 1)
	}
	assert.Equal(t, cluster.Result{Err: "gpu_cmode: reset must be run as root", Code: 1}, r.N1.Start("alice", "gpu-cmode reset").Wait())
	assert.Contains(t, r.Admin(r.N1, "gpu-cmode --help"), "usage: gpu-cmode")
	version := r.Admin(r.N1, "cat /kit/version")
	assert.Equal(t, lines("gpu-cmode "+version, "gpu_cmode "+version), r.Admin(r.N1, "gpu-cmode --version; ld.so /kit/gpu_cmode.so --version"))
}
