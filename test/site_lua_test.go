package test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestAdviceOnTheLuaPluginLeavesSrunWorking(t *testing.T) {
	r := rig.Own(t, cluster.Options{NoPlugin: true})
	r.Admin(r.Login, "cd /etc/slurm; mkdir one two; touch {one,two}/gpu_cmode.lua two/other.lua")
	for _, scripts := range []string{"/etc/slurm/one/gpu_cmode.lua", "/etc/slurm/one/*.lua", "failonerror /etc/slurm/two/gpu_cmode.lua", "/etc/slurm/two/*.lua"} {
		r.Plugstack("# the site's plugins\nrequired /kit/lua.so " + scripts)
		advice := r.Login.Root("gpu-cmode enable").Err
		if line := regexp.MustCompile(`delete line (\d+) of (\S+)`).FindStringSubmatch(advice); line != nil {
			r.Admin(r.Login, "sed -i "+line[1]+"d "+line[2])
		} else {
			require.Contains(t, advice, "move /etc/slurm/two/gpu_cmode.lua out of that directory", scripts)
			r.Admin(r.Login, "mv /etc/slurm/two/gpu_cmode.lua /etc/slurm")
		}
		r.Admin(r.Login, "gpu-cmode enable")
		r.Prints("srun --gres gpu:1 --gpu_cmode=shared cuda-modes", "modes shared")
		assert.Equal(t, scripts == "/etc/slurm/two/*.lua", strings.Contains(r.OK("cat /etc/slurm/plugstack.conf"), "lua.so"), scripts)
	}
}

func TestLuaPluginsVariablesAreTheLastResort(t *testing.T) {
	r := rig.Usual(t)
	const a, b = "_SLURM_SPANK_OPTION_lua_gpu_cmode", "SLURM_SPANK__SLURM_SPANK_OPTION_lua_gpu_cmode"
	r.Prints(b+"=shared srun --gres gpu:1 --gpu_cmode=prohibited $Q", prohibited)
	r.Prints(b+"=shared "+a+"=prohibited srun --gres gpu:1 $Q", prohibited)
	assert.Equal(t, lines(shared, shared, shared), r.Batch(b+"=shared sbatch -N2 --gres gpu:1", "$Q; srun $Q"))
}

func TestJobFromASubmitHostWithTheLuaPluginKeepsItsMode(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Admin(r.Login, "cp /kit/lua.so /usr/lib/*/slurm-wlm/gpu_cmode.so")
	r.Prints("srun --gres gpu:1 --gpu_cmode=shared $Q", shared)
	assert.Equal(t, lines(shared, prohibited), r.Batch("sbatch --gres gpu:1 --gpu_cmode=shared", "$Q; srun --gpu_cmode=prohibited $Q"))
	assert.Equal(t, shared, r.Batch("sbatch --export=NONE --gres gpu:1 --gpu_cmode=shared", "/usr/bin/"+cluster.Q))
	r.Prints("salloc --gres gpu:1 --gpu_cmode=shared srun $Q", shared)
}

func TestMovingFromLuaWithOneSharedPlugstack(t *testing.T) {
	r := rig.Own(t, cluster.Options{NoPlugin: true})
	r.Plugstack("required /kit/lua.so /etc/slurm/gpu_cmode.lua")
	job := r.OK("sbatch --parsable --hold -o out --gres gpu:1 --gpu_cmode=shared --wrap '$Q; srun $Q'")
	r.Plugstack("required /kit/lua.so\nrequired gpu_cmode.so")
	assert.Contains(t, r.Login.Root("gpu-cmode check").Err, "so every srun fails", "the whole line must go")
	r.Plugstack("required gpu_cmode.so")
	r.OK("scontrol release " + job)
	r.Ended(job)
	assert.Equal(t, lines(shared, shared), r.Read("out"))

	// And out again: a queued job then runs, without its mode.
	job = r.OK("sbatch --parsable --hold -o out --gres gpu:1 --gpu_cmode=shared --wrap 'srun $Q'")
	assert.Equal(t, job, r.Admin(r.Login, "squeue -ht PD -o %i"))
	r.Plugstack("")
	r.OK("scontrol release " + job)
	r.Ended(job)
	out, err := os.ReadFile(r.Home("out"))
	require.NoError(t, err)
	assert.Contains(t, string(out), exclusive)
}
