package test

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseResetMakesNoGPUStricterUnderARunningJob(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]cluster.Options{"usual": {}, "Slurm's defaults": {Conf: noContain.Conf, Unfenced: true}} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, options)
			r.N1.SetModes("SSSS")
			// Without contain, nothing on the node shows this job.
			job := allocate(r, "-w n1 --gres gpu:1")
			r.Admin(r.N1, "SQUEUE_PARTITION=Viz SLURM_CLUSTERS=other gpu-cmode reset")
			assert.Contains(t, r.Admin(r.N1, "gpu-cmode status"), "GPU-n1-0  shared (exclusive is due)")
			assert.Zero(t, r.N1.Root("gpu-cmode check").Code)

			srun := "srun --jobid " + job
			r.Prints(srun+" cuda-modes; "+srun+" --gpu_cmode=prohibited cuda-modes", "modes shared", "modes prohibited")
			r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
			r.Settled()
			r.Prints(srun+" cuda-modes", "modes shared")
			assert.Equal(t, "SESS", r.N1.Modes())
			r.OK("scancel " + job)
		})
	}
}

func TestResetInAPrologGivesTheDefaultToTheJobThatStarts(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: []string{"Prolog=/cluster/bin/prolog"}, Commands: map[string]string{"prolog": "#!/bin/sh\n/usr/sbin/gpu-cmode reset"}})
	r.N1.SetModes("SSSS")
	first := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 bash -c '$Q; hold a'")
	r.N1.SetModes("SSSS")
	r.Prints("srun -w n1 --gres gpu:1 $Q", exclusive)
	assert.Equal(t, "SESS", r.N1.Modes())
	assert.Equal(t, exclusive, first.Finish().Out)
}

func TestResetAndTheHealthCheckWorkWhileTheControllerIsDown(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 hold a")
	r.Admin(r.Login, "kill -STOP $(cat /run/slurmctld.pid)")
	var resets []*cluster.Process
	for _, node := range r.Nodes() {
		node.SetModes("SSSS")
		resets = append(resets, node.Start("root", "gpu-cmode reset && gpu-cmode check --node-only"))
	}
	for _, reset := range resets {
		assert.Zero(t, reset.Wait().Code, reset.Wait())
	}
	assert.Equal(t, "SSSS EEEE", r.N1.Modes()+" "+r.N2.Modes())
	r.Admin(r.Login, "kill -CONT $(cat /run/slurmctld.pid)")
	job.Finish()
}

func TestPromiseGPUThatIsLeftTooStrictTakesNoJobInSilence(t *testing.T) {
	forEachFencing(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		failRestore(t, r, "error 999")
		refusal := []string{"n1: an earlier step has left a GPU prohibited: cannot restore /dev/nvidia0 to exclusive: " +
			"nvmlDeviceSetComputeMode: Unknown Error: use another node, and tell your administrator"}
		assert.Equal(t, refusal, r.Refused("srun -w n1 --gres gpu:1 echo ran"))
		assert.Equal(t, refusal, rig.Messages(r.Batch("sbatch -w n1 --gres gpu:1", "echo ran")))
		r.Prints("srun -w n1 echo ran", "ran")

		r.N1.SetModes("SEEE")
		r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes shared")
		r.AllEnded()
		assert.Equal(t, "idle idle", r.NodeStates())
		r.N1.Faults()
		r.Admin(r.N1, "gpu-cmode reset")
	})
}

func TestPromiseSwitchingThePluginOnAndOffHarmsNoJobThatAskedForNothing(t *testing.T) {
	r := rig.Own(t, cluster.Options{NoPlugin: true, Conf: noContain.Conf, Unfenced: true})
	r.N1.SetModes("SSSS")
	r.N2.SetModes("SSSS")
	const stage = "hold %[1]s; srun -n2 cuda-modes | uniq >>%[2]s; touch %[1]s.done; "
	var script string
	for _, name := range []string{"enabled", "exclusive", "reset", "neighbour"} {
		script += fmt.Sprintf(stage, name, "running")
	}
	running := r.OK("sbatch --parsable -N2 -n2 --gres gpu:3 --wrap '" + script + "'")
	queued := r.OK("sbatch --parsable -d " + running + " -N2 -n2 --gres gpu:2 --wrap '" + fmt.Sprintf(stage, "started", "queued") + fmt.Sprintf(stage, "disabled", "queued") + "'")
	pass := func(name string) {
		r.Reached(name)
		r.Continue(name)
		r.Until("a step has run", func() bool { _, err := os.Stat(r.Home(name + ".done")); return err == nil })
	}
	r.Reached("enabled")

	assert.Contains(t, r.Admin(r.N1, "gpu-cmode enable"), "gpu_cmode.so\nLeft to do on this host:\n  systemctl restart slurmd\n  gpu-cmode check")
	require.NoError(t, r.N1.RestartSlurmd())
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited cuda-modes; srun -w n1 --gres gpu:1 cuda-modes", "modes prohibited", "modes shared")
	pass("enabled")
	assert.Contains(t, r.Admin(r.N1, "gpu-cmode enable default=exclusive"), "gpu_cmode.so default=exclusive\nLeft to do on this host:\n  gpu-cmode reset\n")
	pass("exclusive")
	for _, node := range r.Nodes() {
		r.Admin(node, "gpu-cmode reset && gpu-cmode check --node-only")
	}
	pass("reset")
	r.Prints("srun -N2 --gres gpu:1 cuda-modes | uniq", "modes exclusive")
	pass("neighbour")
	r.Ended(running)
	pass("started")
	assert.Regexp(t, `^removed from /\S+/plugstack.conf: required `, r.Admin(r.N1, "gpu-cmode disable"))
	pass("disabled")
	r.Ended(queued)

	assert.Equal(t, lines(slices.Repeat([]string{"modes shared shared shared"}, 4)...), r.Read("running"))
	assert.Equal(t, lines("modes exclusive exclusive", "modes exclusive exclusive"), r.Read("queued"))
	assert.Empty(t, r.Admin(r.Login, "cat /etc/slurm/plugstack.conf"))
	// The slurmd of n2 was not restarted, so no epilog has cleared up there.
	r.Admin(r.N2, "gpu-cmode enable default=exclusive && gpu-cmode reset")
}

func TestEnableKeepsTheFilesOwnerAndChangesTheFileThatHasTheLine(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	const setUp = "mkdir d; echo 'required gpu_cmode.so timeout=9 # ours' >real; chown bob:project real; chmod 664 real; ln -s ../real d/a.conf; echo 'include /site/d/*' >plugstack.conf"
	const show = " >/dev/null; stat -c '%U:%G %a' real; readlink d/a.conf; cat plugstack.conf real"
	assert.Equal(t, lines("bob:project 664", "../real", "include /site/d/*", "required gpu_cmode.so default=shared # ours"), inCopy(r.N1, setUp, "enable default=shared timeout="+show).Out)
	assert.Equal(t, lines("bob:project 664", "../real", "include /site/d/*"), inCopy(r.N1, setUp, "disable"+show).Out)
	for _, bad := range []string{"default=sahred", "defualt=", "allow=shared partition_default=exclusive:Viz", "nvidia_path=/$(printf %05000d)"} {
		result := inCopy(r.N1, setUp, "enable "+bad+" || cat real")
		assert.Equal(t, "required gpu_cmode.so timeout=9 # ours", result.Out, bad)
		assert.Contains(t, result.Err, "is unchanged", bad)
	}
	assert.Contains(t, inCopy(r.N1, "ln -sf /usr/share/gpu_cmode/gpu_cmode.conf plugstack.conf", "enable timeout=9").Err, "leads to the package's own file")
}
