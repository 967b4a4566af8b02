package mps

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// This file runs in the helper that a task starts. The helper has the job's mounts, its clock
// stops while the job is suspended, and it dies with the task.

// Order is what a step asks of its helper.
type Order struct {
	// Daemon is the one to start, unless the job has one. Its StepDir is the step's directory.
	Daemon
	Logs Logs
	CPUs string // the job's on this node, as in "0-3,8"; empty if Slurm does not say
}

// Started is a daemon that answers.
type Started struct {
	Daemon  `json:"daemon"`
	Warning string `json:"warning,omitempty"` // for the user
}

// Hold makes a step a holder of the job's daemon on its GPUs, which it starts if there is none.
// With an error, it returns the daemon as far as it has got.
func (k *Keeper) Hold(ctx context.Context, order Order) (Started, error) {
	if order.UID == 0 {
		return Started{}, errors.New("a daemon of root's would serve every user: submit the job as another user")
	}
	for {
		joined, doneStarting, err := k.joinOrReserve(ctx, order, order.Devices())
		switch {
		case joined != nil:
			return k.connect(ctx, *joined, order.Logs)
		case err == nil:
			defer doneStarting()
			return k.startFirst(ctx, order)
		case !errors.Is(err, rundir.ErrBusy):
			return Started{}, err
		}
		unlock, err := k.lock(ctx, startLock, order.Devices())
		if err != nil {
			return Started{}, fmt.Errorf("%w: another step is still starting or stopping it", err)
		}
		unlock()
	}
}

// joinOrReserve copies the record of the job's daemon into the step's directory. If there is no daemon
// it takes startLock, or returns rundir.ErrBusy. Meanwhile it has recordsLock on the given devices.
func (k *Keeper) joinOrReserve(
	ctx context.Context, order Order, devices []int,
) (joined *Daemon, doneStarting func(), err error) {
	unlock, err := k.lock(ctx, recordsLock, devices)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot lock the MPS daemon's records: %w", err)
	}
	defer unlock()
	// The lock comes first. Otherwise a start could finish between our look and our lock.
	doneStarting, busy := k.lockWith(rundir.TryLock, startLock, order.Devices())
	all, err := k.held(k.Dir.StepsOf(order.Job()), order.Devices())
	if err == nil && len(all) == 0 {
		return nil, doneStarting, busy
	}
	if busy == nil {
		doneStarting()
	}
	switch {
	case err != nil:
		return nil, nil, err
	case !all[0].HasAll(order.Devices()):
		return nil, nil, ErrPartly
	case !slices.Equal(devices, all[0].Devices()):
		unlock() // another task of this step may have the daemon's other GPUs, and write the same file
		return k.joinOrReserve(ctx, order, all[0].Devices())
	}
	daemon := all[0].Daemon
	daemon.StepDir = order.StepDir
	if err := daemon.Save(); err != nil {
		return nil, nil, err
	}
	return &daemon, nil, nil
}

// connect checks that a daemon which the step has joined answers.
func (k *Keeper) connect(ctx context.Context, d Daemon, logs Logs) (Started, error) {
	joined := Started{Daemon: d}
	dir := d.findDirectory(nil)
	defer dir.close()
	if err := d.tell(ctx, areYouThere, dir, k.NvidiaPath); err != nil {
		return joined, errors.New("the job's MPS daemon runs, but does not answer: submit the job again")
	}
	if logs.Asked != "" && logs.Asked != d.Logs {
		joined.Warning = LogsVar + " has no effect, since the job's MPS daemon runs already: " +
			"set it before you submit the job"
	}
	return joined, nil
}

// startFirst starts a daemon on GPUs where no step holds one. It needs startLock.
func (k *Keeper) startFirst(ctx context.Context, order Order) (Started, error) {
	// A step that was killed may have left a daemon here, whose server would keep ours from the GPU.
	copies, _ := k.copiesIn(k.Dir.StepsOf(order.Job())) // joinOrReserve has read them all
	for _, left := range copies {
		if left.hasAny(order.Devices()) {
			if err := k.stop(timed.Left(ctx)/2, left, []Daemon{left}); err != nil {
				return Started{}, left.notStopped(err)
			}
		}
	}
	started, err := k.start(ctx, order)
	if started.PID != 0 { // else no daemon has been tried
		k.countStart(order.Daemon, err == nil)
	}
	return started, err
}
