package test

import (
	"regexp"
	"strings"
	"testing"
	"time"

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

func TestAdviceOnDeviceOrderWorksBesideATaskProlog(t *testing.T) {
	r := rig.Own(t, cluster.Options{
		Unfenced: true, Prepare: "touch /driver/fast.3", Conf: []string{"TaskProlog=/cluster/bin/order"},
		Commands: map[string]string{"order": "#!/bin/sh\necho export CUDA_DEVICE_ORDER=PCI_BUS_ID"},
	})
	const job = "srun " + ordinary + " cuda-modes -v"
	assert.Contains(t, lines(r.Refused(job)...), "export CUDA_DEVICE_ORDER=PCI_BUS_ID before you submit")
	r.Prints("export CUDA_DEVICE_ORDER=PCI_BUS_ID; "+job, "direct GPU-n1-0=shared")
}

func TestPromiseStepOutlastsAControllerThatStallsLongerThanSqueueWaits(t *testing.T) {
	options := slurmsDefaults
	wait := 3 * time.Duration(cluster.Slowness()) * time.Second
	options.Conf = []string{"PrologFlags=", "MessageTimeout=" + strings.TrimSuffix(wait.String(), "s")}
	r := rig.Own(t, options)
	// The controller stalls just as the node asks it. srun has had its own answer by then.
	questions := watchQuestions(r, r.N1, "while [ -e /gate ]; do sleep 0.1; done")
	r.Admin(r.N1, "touch /gate")
	job := r.Login.Start("alice", "srun -w n1 --exclusive --gpu_cmode=shared cuda-modes")
	r.Until("the node asks", func() bool { return questions() > 0 })
	r.Admin(r.Login, "kill -STOP $(cat /run/slurmctld.pid)")
	r.Admin(r.N1, "rm /gate")
	time.Sleep(wait * 14 / 10)
	r.Admin(r.Login, "kill -CONT $(cat /run/slurmctld.pid)")
	assert.Equal(t, "modes shared shared shared shared", job.Wait().Out, job.Wait())
}

func TestAdviceWhenTheControllerCannotBeAskedWorks(t *testing.T) {
	options := slurmsDefaults
	options.Conf = []string{"PrologFlags=", "MessageTimeout=" + strings.TrimSuffix((3*time.Duration(cluster.Slowness())*time.Second).String(), "s")}
	r := rig.Own(t, options)
	const cpuJob = "SLURM_GPU_CMODE=shared srun -w n1 echo ran"
	watchQuestions(r, r.N1, "[ ! -e /down ] || { echo slurm_load_jobs error: Socket timed out >&2; exit 1; }")
	r.Admin(r.N1, "touch /down")
	refusal := lines(r.Refused(cpuJob)...)
	assert.Regexp(t, `squeue says "slurm_load_jobs error: Socket timed out".*: try again when the controller answers, or ask for no mode$`, refusal)
	assert.NotContains(t, refusal, "--gres")
	r.Prints("srun -w n1 echo ran", "ran")
	r.Admin(r.N1, "rm /down")
	r.Prints(cpuJob, "ran")

	r.Admin(r.N1, "rm $(realpath /usr/bin/squeue)")
	assert.Contains(t, lines(r.Refused(cpuJob)...), "have the site install Slurm's client commands on the node")
	r.Admin(r.N1, "cp /real/squeue /usr/local/bin")
	r.Prints(cpuJob, "ran")

	assert.Contains(t, lines(r.Refused("srun -w n1 --gpu_cmode=shared echo ran")...), "add --gres, as in --gres=gpu:1, or ask for no mode")
}

func TestStatusShowsTheLastJobsAfterDisable(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.Hold("alice", "a", "srun -w n1 "+ordinary+" hold a")
	r.Admin(r.N1, "gpu-cmode disable")
	status := r.N1.Root("gpu-cmode status")
	assert.Zero(t, status.Code)
	assert.Regexp(t, `GPU-n1-0 +shared +job 1 step 0 \(alice\)`, status.Out)
	assert.Contains(t, status.Err, "warning: /etc/slurm/plugstack.conf does not list the plugin")
	job.Finish()
	assert.NotContains(t, r.Admin(r.N1, "gpu-cmode status"), "job")
}

func TestEnableSaysWhatItHasReplacedAndWhereATypoIs(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: "node_allow=none:n1 timeout=9"})
	assert.Regexp(t, `^written to .*\nreplaced: node_allow=none:n1 timeout=9\n`, inCopy(r.Login, "true", "enable node_allow=none:n2 timeout=").Out)
	assert.NotContains(t, inCopy(r.Login, "true", "enable node_allow=none:n1 node_allow=none:n2").Out, "replaced")

	for _, typo := range []string{"defualt=shared", "default=sahred", "shared", "timeout=9 timeout=8"} {
		result := inCopy(r.Login, "true", "enable "+typo)
		assert.Equal(t, 1, result.Code, typo)
		assert.Regexp(t, `^gpu_cmode: bad argument "\S+": .*; /site/plugstack.conf is unchanged$`, result.Err)
	}
	assert.Contains(t, inCopy(r.Login, "sed -i s/timeout/timeot/ plugstack.conf", "enable drain=yes").Err, "(/site/plugstack.conf:1)", "this typo is in the file")
}

func TestUnknownOptionIsNamedInOurOwnWords(t *testing.T) {
	r := rig.Usual(t)
	for args, named := range map[string]string{
		"status --jsno": "--jsno", "-x status": "-x", "status --json --plugstack": "--plugstack", "check --node-only=maybe": "--node-only=maybe",
	} {
		want := `gpu_cmode: cannot use the option "` + named + `": give --json, --node-only, --config-only or --plugstack FILE (see gpu-cmode --help)`
		assert.Equal(t, cluster.Result{Err: want, Code: 2}, r.N1.Root("gpu-cmode "+args))
	}
}

func TestPromiseGPUThatHangsTheDriversStartHarmsOnlyJobsThatMayOpenIt(t *testing.T) {
	forEachFencing(t, cluster.Options{Plugin: "timeout=" + timeout}, func(t *testing.T, r *rig.Rig) {
		undo := r.N1.HangAtStart(3)
		defer undo()
		const late = "the driver did not answer within"
		assert.Contains(t, lines(r.Refused("srun -w n1 --gres gpu:4 --gpu_cmode=shared true")...), late)
		r.Prints("srun -w n1 --gres gpu:1 echo ran", "ran")
		assert.Contains(t, r.N1.Root("gpu-cmode check").Err, late)
		if r.Options.Unfenced {
			assert.Contains(t, lines(r.Refused("srun -w n1 "+ordinary+" true")...), late)
		} else {
			r.Prints("srun -w n1 "+ordinary+" cuda-modes", "modes shared")
			assert.Equal(t, "EEEE", r.N1.Modes())
			// Slurm has taken the extern step out of its device cgroup before it calls our last hook.
			// So the job-wide mode is put back only by the GPU's next job, which is inside its own.
			assert.Equal(t, "modes shared", r.Batch("sbatch -w n1 "+ordinary, "srun cuda-modes"))
			r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
			assert.Equal(t, "EEEE", r.N1.Modes())
		}
		r.AllEnded()
		assert.Equal(t, "idle idle", r.NodeStates())
	})
}

func TestPromiseAsynchronousStepIsMetOrRefused(t *testing.T) {
	needSlurm(t, 2605, "srun --async")
	forEachFencing(t, cluster.Options{Conf: []string{"SlurmctldParameters=enable_stepmgr"}}, func(t *testing.T, r *rig.Rig) {
		async := func(options string) string {
			r.Batch("sbatch -w n1 --gres gpu:1", "srun --async -o async "+options+
				" cuda-modes; while squeue -hs -j $SLURM_JOB_ID -o %i | grep -q '\\.0$' || [ ! -s async ]; do sleep 0.1; done")
			defer r.OK("rm async")
			return r.Read("async")
		}
		assert.Equal(t, "modes shared", async("--gpu_cmode=shared"))
		assert.Equal(t, "modes prohibited", async("--export=PATH --gpu_cmode=prohibited"))
	})
}
