package test

import (
	"testing"

	"gpu_cmode/test/internal/rig"
)

// The modes as nvidia-smi prints them.
const (
	shared     = "Default"
	exclusive  = "Exclusive_Process"
	prohibited = "Prohibited"
)

func runExamples(r *rig.Rig) {
	r.Prints("srun --gres gpu:1 --gpu_cmode=shared $Q", shared)
	r.Prints("srun --gres gpu:1 --gpu_cmode=exclusive $Q", exclusive)
	r.Prints("srun --gres gpu:1 --gpu_cmode=prohibited $Q", prohibited)
	r.Prints("srun --gres gpu:4 --gpu_cmode=shared $Q", shared, shared, shared, shared)
	r.Prints("srun -l -N 2 --ntasks-per-node=1 --gres gpu:1 --gpu_cmode=shared $Q | sort", "0: Default", "1: Default")
}

func TestPromiseExamplesGetTheirMode(t *testing.T) {
	runExamples(rig.Usual(t))
}

func TestExclusiveIsSetOnASharedGPU(t *testing.T) {
	r := rig.Usual(t)
	r.N1.SetModes("SEEE")
	r.Prints("srun --gres gpu:1 --gpu_cmode=exclusive $Q", exclusive)
}
