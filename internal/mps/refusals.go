package mps

import "errors"

// This file says why a step cannot have a GPU that a daemon has.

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

// endOtherSteps is what frees the GPUs of a daemon that has died.
const endOtherSteps = "cancel the job's other sruns, or wait until they have ended"

// wayToShared is the advice for a daemon that has died. A script that holds it need not end.
func (d Held) wayToShared() string {
	if d.BySteps {
		return endOtherSteps + ", and then ask for shared"
	}
	return "ask for shared"
}

// Refusal returns why a step with a request cannot have one of the daemon's GPUs, or nil. A daemon that
// has died is not replaced while any step holds it, since its server may still be at work for that step.
func (d Held) Refusal(wantsMPS, servesAll bool) error {
	const died = "the job's MPS daemon has died, and is not restarted under running tasks: "
	switch {
	case d.Died && d.BySteps && d.ByScript && wantsMPS:
		return errors.New(died + d.wayToShared())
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
