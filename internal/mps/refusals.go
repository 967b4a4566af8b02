package mps

import (
	"errors"
	"fmt"

	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

// This file says why a step cannot have a daemon, or a GPU that a daemon has.

var (
	// ErrPartly refuses a task that has GPUs of a daemon, and others too.
	ErrPartly = errors.New("the job's MPS daemon has only some of the task's GPUs: " +
		"use mps on the same GPUs as the job's other steps, or wait until they have ended")
	// ErrOverlap refuses tasks that would need two daemons on one GPU.
	ErrOverlap = errors.New("the tasks' sets of GPUs overlap but differ, and a GPU can have only one daemon: " +
		"bind the tasks to the same GPUs, or to separate ones")
	errServed = errors.New("the job's MPS daemon serves it: ask for mps; " +
		"to compare modes in one job, give sbatch none, and give one to each srun in turn")
)

// CheckGPUs returns why these GPUs can have no daemon, or nil.
func CheckGPUs(gpus nvidia.GPUs, doubt *fence.Doubt, node slurmconf.Node) error {
	switch {
	case doubt != nil:
		return fmt.Errorf("%s, and the daemon is for whole GPUs that are the job's alone: %s", doubt.Cause, doubt.Cure)
	case len(gpus.WithMIG()) > 0:
		return errors.New("MIG is on, and the daemon is for whole GPUs: use a GPU without MIG, or ask for no mode")
	}
	return CheckNode(node)
}

// CheckNode refuses a node with Slurm's own gres/mps. The sample prolog for that takes any MPS
// process for its own, and sets the node down.
func CheckNode(node slurmconf.Node) error {
	if node.Count("mps") > 0 {
		return errors.New("the node has Slurm's gres/mps, which cannot run beside this daemon: use another node, or ask for shared")
	}
	return nil
}

// endOtherSteps is what frees the GPUs of a daemon that has died.
const endOtherSteps = "cancel the job's other steps, or wait until they have ended"

// Refusal returns why a step with a request cannot have one of the daemon's GPUs, or nil. A daemon that
// has died is not replaced while any step holds it, since its server may still be at work for that step.
func (d Held) Refusal(wantsMPS, servesAll bool) error {
	const died = "the job's MPS daemon has died, and is not restarted under running tasks: "
	switch {
	case d.Died && d.BySteps && d.ByScript && wantsMPS:
		return errors.New(died + endOtherSteps + ", and then ask for shared")
	case d.Died && d.BySteps:
		return errors.New(died + endOtherSteps)
	case d.Died && wantsMPS:
		return errors.New(died + "ask for shared, or submit the job again")
	case d.Died:
		return nil
	case !servesAll:
		return ErrPartly
	case !wantsMPS:
		return errServed
	}
	return nil
}
