package mps

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// This file says when a daemon stops: once no live step holds it.

// ended returns the directories of the steps that have ended.
func (k *Keeper) ended() []string { return slices.DeleteFunc(k.Dir.Steps(), k.IsLive) }

// LeftOn returns those of the ended steps that still have a daemon on a GPU that is wanted.
func (k *Keeper) LeftOn(wanted func(nvidia.GPU) bool) []string {
	return slices.DeleteFunc(k.ended(), func(step string) bool {
		copies, _ := List(k.Dir.Step(step)) // the epilog reports the error
		return !slices.ContainsFunc(copies, func(d Daemon) bool { return slices.ContainsFunc(d.GPUs, wanted) })
	})
}

// LeftAfter returns the ended steps that a job's epilog releases. It leaves out another job's daemon
// that still runs. That job's epilog will stop it, or has failed to, and we would only wait.
func (k *Keeper) LeftAfter(job uint32) []string {
	return slices.DeleteFunc(k.ended(), func(step string) bool {
		copies, _ := List(k.Dir.Step(step))
		return slices.ContainsFunc(copies, func(d Daemon) bool { return d.Job() != job && d.hasProcesses() })
	})
}

// ReleaseWhere is Release for the steps that isEnding names. It finds this process's
// own step even if that step's directory is gone.
func (k *Keeper) ReleaseWhere(isEnding func(step string) bool) (deaths, failures []error) {
	steps := append(k.Dir.Steps(), k.rememberedSteps()...)
	return k.Release(slices.DeleteFunc(steps, func(step string) bool { return !isEnding(step) }))
}

// Release ends the holds of steps that have ended. A daemon that has died under one is no failure of the node.
func (k *Keeper) Release(steps []string) (deaths, failures []error) {
	var copies []Daemon
	for _, step := range slices.Compact(slices.Sorted(slices.Values(steps))) {
		if k.Dir.Check() == nil {
			recorded, err := List(k.Dir.Step(step))
			copies = append(copies, recorded...)
			if err != nil {
				failures = append(failures, err)
			}
		}
		copies = append(copies, k.rememberedFor(step)...)
	}
	if len(copies) == 0 {
		return nil, failures
	}
	ctx, stop := timed.Limit(k.StopLimit, fmt.Errorf("it did not end within %gs", k.StopLimit.Seconds()))
	defer stop()
	var daemons []Daemon
	var calls []*timed.Call[bool]
	for _, d := range copies {
		if !slices.ContainsFunc(daemons, d.isSame) {
			its := slices.DeleteFunc(slices.Clone(copies), func(other Daemon) bool { return !d.isSame(other) })
			daemons = append(daemons, d)
			calls = append(calls, timed.Start(func() (bool, error) { return k.releaseDaemon(its) }))
		}
	}
	for i, d := range daemons {
		died, err := calls[i].Wait(ctx)
		if err != nil {
			failures = append(failures, d.notStopped(err))
		}
		if died {
			deaths = append(deaths, d.deathNotice())
		}
	}
	return deaths, failures
}

func (d Daemon) deathNotice() error {
	const format = "the MPS daemon of job %d on %s has died, so programs that started since have not used MPS: " +
		"its logs may say why, and are kept if you export %s to the job when you submit it"
	return fmt.Errorf(format, d.Job(), strings.Join(nvidia.Paths(d.Devices()), ", "), LogsVar)
}

func (d Daemon) notStopped(cause error) error {
	return fmt.Errorf("cannot stop an MPS daemon: process %d with %s: %w", d.PID, d.Directory, cause)
}

// releaseDaemon removes copies of one daemon's record, and stops the daemon if no live step has another.
func (k *Keeper) releaseDaemon(ours []Daemon) (died bool, err error) {
	d := ours[0]
	died = d.HasDied()
	left, err := k.endHolds(ours)
	if err != nil || len(left) == 0 {
		return died, err
	}
	// Without the lock, another process is stopping this daemon too, which does no harm.
	if unlock, err := k.lockWith(rundir.TryLock, startLock, d.Devices()); err == nil {
		defer unlock()
	}
	return died, k.stop(k.StopLimit, d, left)
}

// endHolds removes our copies if another step holds the daemon. If none does, it closes the daemon
// to new steps, and returns all the copies, which must stay until the daemon has stopped.
func (k *Keeper) endHolds(ours []Daemon) (left []Daemon, err error) {
	d := ours[0]
	if unlock, err := k.lockWith(rundir.Lock, recordsLock, d.Devices()); err == nil {
		defer unlock() // after an error, no step can take the lock and join either
	}
	var unreadable error
	for _, step := range k.Dir.StepsOf(d.Job()) {
		copied, err := d.CopyIn(k.Dir.Step(step))
		switch {
		case err != nil && k.IsLive(step):
			unreadable = err // that step may hold it
		case copied != nil && k.isHold(*copied):
			return nil, removeRecords(ours)
		case copied != nil:
			left = append(left, *copied)
		}
	}
	if unreadable != nil {
		return nil, unreadable
	}
	// Our own step is live for all other processes until its release is over.
	for _, copied := range left {
		copied.Closed = true
		_ = copied.Save() // where this fails, so would a step that joins
	}
	return append(left, d), nil
}

// stop ends a daemon that no step holds, and then removes these copies of its record.
func (k *Keeper) stop(limit time.Duration, d Daemon, copies []Daemon) error {
	if err := d.Stop(limit, k.NvidiaPath, k.Log); err != nil {
		return err
	}
	return removeRecords(copies)
}

func removeRecords(copies []Daemon) (first error) {
	for _, copied := range copies {
		err := copied.RemoveRecord()
		first = cmp.Or(first, err)
	}
	return first
}

// Repair is Release for steps that have ended long ago. Their users are gone, so it only logs a daemon's death.
func (k *Keeper) Repair(steps []string) (failures []error) {
	deaths, failures := k.Release(steps)
	for _, death := range deaths {
		k.Log(death.Error())
	}
	return failures
}
