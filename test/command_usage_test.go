package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestUnknownOptionIsNamedInOurOwnWords(t *testing.T) {
	r := rig.Usual(t)
	for args, named := range map[string]string{
		"status --jsno": "--jsno", "-x status": "-x", "status --json --plugstack": "--plugstack", "check --node-only=maybe": "--node-only=maybe",
	} {
		want := `gpu_cmode: cannot use the option "` + named + `": give --json, --node-only, --config-only or --plugstack FILE (see gpu-cmode --help)`
		assert.Equal(t, cluster.Result{Err: want, Code: 2}, r.N1.Root("gpu-cmode "+args))
	}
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
