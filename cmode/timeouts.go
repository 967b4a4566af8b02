package cmode

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/internal/timed"
)

// limit is the time for all that a hook waits for.
type limit struct {
	work  time.Duration
	grace time.Duration // the hook waits this much longer, so that the worker can report its own timeout
	spent time.Duration // how much of work is used up already
}

// controllerTimeoutForRepair is how long a step with no request waits for the controller to name its job's GPUs.
const controllerTimeoutForRepair = 2 * time.Second

// EarlyControllerTimeout is the most time for the controller while the worker has not told its hook a deadline.
// The hook gives up after FIRST_WAIT_MS in spank/plugin.h, so this must be less.
const EarlyControllerTimeout = 25 * time.Second

// timeouts has every time limit of the work with GPUs.
type timeouts struct {
	full       limit // the site's timeout=
	end        limit // for a wait inside slurmstepd, which no cancel can interrupt
	epilog     limit
	controller time.Duration // for it to name a job's GPUs
}

// timeoutsFor shortens the site's timeout where Slurm would drain the node for so long a wait. Two waits can follow
// each other: to set the job-wide mode, and to undo it. So each gets two fifths of Slurm's limit.
func timeoutsFor(timeout time.Duration, slurm slurmconf.Node) timeouts {
	full := limit{work: timeout, grace: 3 * time.Second}
	capped := func(slurms time.Duration) limit {
		if slurms == 0 {
			return full
		}
		return limit{work: min(full.work, slurms*2/5), grace: min(full.grace, slurms/20)}
	}
	// squeue gives up after MessageTimeout, so this outlasts two of its waits. Slurm allows at most 100 s for one.
	controller := 2*min(slurm.MessageTimeout, 100*time.Second) + 5*time.Second
	return timeouts{full: full, end: capped(slurm.StepLimit), epilog: capped(slurm.EpilogLimit), controller: controller}
}

func (l timeouts) ofLaunch(step claims.Step) limit {
	if step.IsExtern() {
		return l.end // slurmstepd itself waits
	}
	return l.full
}

// ofController is the time in which the controller must name a job's GPUs.
func (l timeouts) ofController(step claims.Step, asks bool) time.Duration {
	switch {
	case !asks:
		return controllerTimeoutForRepair
	case step.IsExtern():
		return min(l.controller, l.end.work/2, EarlyControllerTimeout)
	}
	return l.controller
}

// ofDaemonStop leaves time for the restore that follows.
func (l timeouts) ofDaemonStop() time.Duration { return min(l.end.work, l.epilog.work) / 2 }

func (l limit) deadline() time.Duration { return l.work - l.spent + l.grace }

func (l limit) start() (ctx context.Context, stop func()) {
	return timed.Limit(l.work-l.spent, lateError(l.work))
}

// startOvertime is for when a GPU that hangs has used up the timeout. The other GPUs get a little more time.
func (l limit) startOvertime() (ctx context.Context, stop func()) {
	return timed.Limit(min(l.work/10, l.grace*2/3), lateError(l.work))
}

// Deadlines says how long each hook should wait for its worker.
type Deadlines struct{ Release, Epilog time.Duration }

// Deadlines returns this node's. A launch tells its tasks their own.
func (n *Node) Deadlines() Deadlines {
	return Deadlines{Release: n.timeouts.end.deadline(), Epilog: n.timeouts.epilog.deadline()}
}

type lateError time.Duration

func (e lateError) Error() string {
	return fmt.Sprintf("the driver did not answer within %gs", time.Duration(e).Seconds())
}

func (lateError) Unwrap() error { return context.DeadlineExceeded }

// lockedError is lateError where we never got as far as the driver.
type lockedError struct{ lateError }

func (e lockedError) Error() string {
	return fmt.Sprintf("another process has kept the GPU locked for %gs", time.Duration(e.lateError).Seconds())
}

// blame corrects a timeout's error. If we were still waiting for the GPU's lock, the driver is not the cause.
func (n *Node) blame(device int, err error) error {
	var late lateError
	if n.Store.WaitsForLock(device) && errors.As(err, &late) {
		return lockedError{late}
	}
	return err
}
