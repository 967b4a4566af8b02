package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestResetFailsWhileSlurmsGPUsAreNotThere(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	const card = "cd /sys/bus/pci/devices; mkdir card; echo 0x10de >card/vendor; echo 0x030200 >card/class; "
	r.Admin(r.N1, "rm /dev/nvidia? /driver/gpus")
	assert.Equal(t, cluster.Result{Err: "gpu_cmode: no NVIDIA driver: nvmlInit: Driver Not Loaded", Code: 1}, r.N1.Root("gpu-cmode reset"))
	assert.Equal(t, 1, inCopy(r.N1, "for n in 0 1 2 3; do ln -s /dev/nvidia$n gpu$n; done; echo 'Name=gpu File=/site/gpu[0-3]' >gres.conf", "reset").Code)
	// A configless node has no slurm.conf at boot.
	const configless = "SLURM_CONF=/none gpu-cmode reset --plugstack /etc/slurm/plugstack.conf"
	assert.Zero(t, r.N1.Root(configless).Code)
	assert.Equal(t, 1, r.N1.Root(card+configless).Code)

	r.N1.ResetDriver()
	r.N1.SetModes("SEEE")
	result := r.N1.Root("sed -i '$d' /driver/gpus; gpu-cmode reset")
	assert.Equal(t, 1, result.Code)
	assert.Contains(t, result.Err, "Slurm gives n1 4 GPUs, but the driver has 3")
	assert.Equal(t, "EEEE", r.N1.Modes())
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

func TestResetUnderDefaultPreviousOnlyRepairs(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so default=previous")
	job := failRestore(t, r, "error 999")
	r.N1.Faults()
	r.N1.SetModes("PSSP")
	assert.Equal(t, "end of job "+job+" step 0 (alice): GPU-n1-0 (/dev/nvidia0): prohibited -> exclusive", r.Admin(r.N1, "gpu-cmode reset"))
	assert.Equal(t, "ESSP", r.N1.Modes())
	r.N1.SetModes("EEEE")
}

func TestPromiseResetFindsANodeWhoseNameIsAnAliasOfItsHost(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.N1.SetModes("SSSS")
	r.Admin(r.N1, "sed -i 's/ n1$/ n1.lab.example n1/' /etc/hosts")
	rename := func(line string) string {
		return `sed -i 's/^NodeName=n.1-2. Port=[^ ]*/NodeName=n1.lab.example/' slurm.conf; echo required gpu_cmode.so ` + line + ` >plugstack.conf`
	}
	allowsNoMode := rename("default=exclusive node_allow=none:n1.lab.example")
	assert.Equal(t, cluster.Result{Out: "n1.lab.example allows no mode, so its GPUs get no default"}, inCopy(r.N1, allowsNoMode, "reset"))
	assert.Equal(t, cluster.Result{}, inCopy(r.N1, rename("default=exclusive node_default=shared:n1.lab.example"), "reset && SLURM_CONF=/site/slurm.conf gpu-cmode check"))

	r.Admin(r.N1, "rm $(realpath /usr/bin/scontrol)")
	result := inCopy(r.N1, allowsNoMode, "reset")
	assert.Equal(t, 1, result.Code)
	assert.Contains(t, result.Err, "slurm.conf has no node n1")
	assert.Empty(t, r.N1.Changes())
	assert.Zero(t, inCopy(r.N1, rename("default=exclusive"), "reset").Code, "no argument depends on the name")
}

func TestResetGivesAScriptItsModeAfterAFailedRestore(t *testing.T) {
	r := rig.Usual(t)
	r.OK("sbatch -w n1 --gres gpu:1 --gpu_cmode=shared --wrap 'srun --gpu_cmode=prohibited hold a; hold b'")
	r.Reached("a")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 error 999")
	r.Continue("a")
	r.Reached("b")
	r.N1.Faults()
	assert.Contains(t, r.N1.Root("gpu-cmode check").Err, "/dev/nvidia0 is prohibited, but should be shared")
	r.Admin(r.N1, "gpu-cmode reset")
	assert.Equal(t, "SEEE", r.N1.Modes())
	r.Continue("b")
}

func TestResetGivesTheDefaultBackAfterRootHasRemovedTheRecords(t *testing.T) {
	r := rig.Own(t, noContain)
	for _, harm := range []string{"rm -r gpu_cmode", "rm gpu_cmode/gpu0", "echo '{' >gpu_cmode/gpu0", "chmod 777 gpu_cmode"} {
		job := r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=shared --wrap 'srun --gpu_cmode=prohibited hold a'")
		r.Reached("a")
		r.Admin(r.N1, "cd /run; "+harm)
		r.Continue("a")
		r.Ended(job)
		assert.Contains(t, r.OK("scontrol show job "+job), "JobState=COMPLETED", harm)
		assert.Contains(t, r.N1.Root("gpu-cmode check").Err, "run gpu-cmode reset", harm)
		r.Admin(r.N1, "rm -rf /run/gpu_cmode a.{up,go}; gpu-cmode reset")
		assert.Equal(t, "EEEE", r.N1.Modes(), harm)
	}
}

func TestJobWideModeWhoseRecordsAreRemovedStaysUntilAReset(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.OK("sbatch --parsable -N2 --gres gpu:1 --gpu_cmode=shared --wrap 'hold a'")
	r.Reached("a")
	modesBecome(r, "SEEE", "SEEE")
	r.Until("the claim is done", func() bool { return r.N2.Workers() == nil })
	r.Admin(r.N2, "rm -r /run/gpu_cmode")
	r.Continue("a")
	r.Ended(job)
	assert.Equal(t, "SEEE", r.N2.Modes())
	assert.Contains(t, r.Admin(r.N2, "gpu-cmode reset"), "shared -> exclusive")
}

func TestPromiseDefaultThatIsWithdrawnNeverComes(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	for change, want := range map[string]string{"default=": "SSSS", "node_allow=none:n1": "SSSS", "node_default=shared:n1": "SSSS", "default=prohibited": "PPPP"} {
		r.Plugstack(r.Options.PluginLine())
		r.N1.SetModes("SSSS")
		job := allocate(r, "-w n1 --gres gpu:1")
		r.Admin(r.N1, "gpu-cmode reset && gpu-cmode enable "+change)
		r.OK("srun -w n1 --gres gpu:1 true; scancel " + job)
		r.AllEnded()
		assert.Equal(t, want, r.N1.Modes(), change)
		assert.Empty(t, r.N1.Leftovers(), change)
	}
	r.N1.SetModes("EEEE")
}

func TestPromiseModeToRestoreSurvivesAnyNumberOfResets(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: "default=previous"})
	first := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared hold a")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 error 999")
	first.Finish()
	r.AllEnded()
	job := allocate(r, "-w n1 --gres gpu:1")
	r.Prints("srun --jobid "+job+" cuda-modes", "modes shared")
	r.N1.Faults()

	r.Admin(r.N1, "gpu-cmode reset && gpu-cmode reset && gpu-cmode check")
	r.Ended(r.OK("srun -w n1 --gres gpu:1 printenv SLURM_JOB_ID"))
	r.Prints("srun --jobid "+job+" cuda-modes", "modes shared")
	r.OK("scancel " + job)
	r.AllEnded()
	assert.Equal(t, "EEEE", r.N1.Modes())
}

func TestPromiseNewJobMakesNoGPUStricterUnderAnOldOneThatSharesIt(t *testing.T) {
	t.Parallel()
	shards := sharing("shard")
	shards.Plugin = "node_default=exclusive:n1"
	for name, c := range map[string]struct {
		options cluster.Options
		gres    string
	}{
		"no_consume": {cluster.Options{Gres: "gpu:no_consume:4", NoDeviceCgroup: true}, "gpu:1"},
		"shards":     {shards, "shard:1"},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, c.options)
			r.N1.SetModes("SSSS")
			sbatch := "sbatch --parsable -w n1 --gres " + c.gres
			r.OK(sbatch + " -o out --wrap 'hold a; $Q | uniq'")
			r.Reached("a")
			r.Admin(r.N1, "gpu-cmode reset")
			assert.Equal(t, "modes shared", r.Batch(sbatch, "cuda-modes"))
			r.Continue("a")
			r.AllEnded()
			assert.Equal(t, shared, r.Read("out"))
			r.Admin(r.N1, "gpu-cmode reset")
		})
	}
}

func TestPromisePendingResetThatFailsIsMadeByTheGPUsNextJob(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.N1.SetModes("SSSS")
	job := allocate(r, "-w n1 --gres gpu:1")
	r.Admin(r.N1, "gpu-cmode reset")
	r.N1.Faults("nvmlDeviceSetComputeMode -1 error 999")
	r.OK("scancel " + job)
	r.AllEnded()
	r.N1.Faults()
	r.OK("srun -w n1 --gres gpu:4 true")
	r.AllEnded()
	assert.Equal(t, "EEEE", r.N1.Modes())
}

func TestPromiseResetMakesNoGPUStricterUnderARunningJob(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]cluster.Options{"usual": {}, "Slurm's defaults": {Conf: noContain.Conf, NoDeviceCgroup: true}} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, options)
			r.N1.SetModes("SSSS")
			// Without contain, nothing on the node shows this job.
			job := allocate(r, "-w n1 --gres gpu:1")
			r.Admin(r.N1, "SQUEUE_PARTITION=Viz SLURM_CLUSTERS=other gpu-cmode reset")
			assert.Contains(t, r.Admin(r.N1, "gpu-cmode status"), "GPU-n1-0  shared (a reset to exclusive is pending)")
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
