package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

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
		"no_consume": {cluster.Options{Gres: "gpu:no_consume:4", Unfenced: true}, "gpu:1"},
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

func TestPromisePostponedChangeThatFailsIsMadeByTheGPUsNextJob(t *testing.T) {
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

func TestPromisePostponedChangeAndNotesSurviveAnUpgrade(t *testing.T) {
	forEachFencing(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		install(r, "released.so")
		r.N1.SetModes("SSSS")
		old := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold a")
		job := allocate(r, "-w n1 --gres gpu:1 --gpu_cmode=prohibited")
		modesBecome(r, "PPSS", "EEEE")
		plain := allocate(r, "-w n1 --gres gpu:1")
		r.Admin(r.N1, "/kit/released-gpu-cmode reset")
		assert.Equal(t, `{"version":1,"index":2}`, r.Admin(r.N1, "cat /run/gpu_cmode/due2"))

		install(r, "gpu_cmode.so")
		r.Prints("srun --jobid "+job+" cuda-modes; srun --jobid "+plain+" cuda-modes", "modes prohibited", "modes shared")
		r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
		assert.Contains(t, r.Admin(r.N1, "gpu-cmode status"), "GPU-n1-2  shared (exclusive is due)")
		old.Finish()
		r.OK("scancel " + job + " " + plain)
	})
}
