package mps

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"gpu_cmode/internal/crash"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// Keeper decides when the daemons of a node start and stop.
//
// A daemon belongs to a job. A step holds it by a copy of its record in the step's directory, and
// the last step to release it stops it.
type Keeper struct {
	Dir        rundir.Dir
	IsLive     func(step string) bool // by the name of the step's directory
	StopLimit  time.Duration          // for all the daemons of one release together
	NvidiaPath []string
	Log        func(line string)

	mu         sync.Mutex
	remembered []Daemon // what this process holds, in case the records are removed
}

// Held is a daemon that has started, and that live steps hold.
type Held struct {
	Daemon
	Died bool
	// If it has died: whether the batch or interactive step holds it, and whether a numbered step does.
	ByScript, BySteps bool
}

// Holds is the daemons of a job, or of a node.
type Holds []*Held

// On returns the daemon that has a GPU, or nil.
func (all Holds) On(device int) *Held {
	if i := slices.IndexFunc(all, func(d *Held) bool { return d.has(device) }); i >= 0 {
		return all[i]
	}
	return nil
}

// Of returns a job's daemons on any of these GPUs, and an error if there may be more.
func (k *Keeper) Of(job uint32, devices []int) (Holds, error) {
	steps := k.Dir.StepsOf(job)
	all, err := k.held(steps, devices)
	for _, daemon := range all {
		if !daemon.HasDied() {
			continue
		}
		// If no step holds it any more, the last one has only just stopped it.
		copies, _ := k.copiesIn(steps)
		for _, copied := range copies {
			if daemon.isSame(copied) && k.isHold(copied) {
				step := copied.step()
				isScript := strings.Contains(step, ".batch.") || strings.Contains(step, ".interactive.")
				daemon.Died = true
				daemon.ByScript = daemon.ByScript || isScript
				daemon.BySteps = daemon.BySteps || !isScript
			}
		}
	}
	return all, err
}

// held returns the daemons that these steps hold on any of the devices. It stops reading once each
// device has one, so that the hundredth step costs no more than the second.
func (k *Keeper) held(steps []string, devices []int) (all Holds, first error) {
	for _, step := range steps {
		if !slices.ContainsFunc(devices, func(device int) bool { return all.On(device) == nil }) {
			return all, nil
		}
		copies, err := k.copiesIn([]string{step})
		first = cmp.Or(first, err)
		for _, d := range copies {
			if d.hasAny(devices) && all.On(d.GPUs[0].Device) == nil && k.isHold(d) {
				all = append(all, &Held{Daemon: d})
			}
		}
	}
	return all, first
}

// copiesIn returns the records in these steps' directories, and an error if a live step may have more.
func (k *Keeper) copiesIn(steps []string) (all []Daemon, first error) {
	for _, step := range steps {
		copies, err := List(k.Dir.Step(step))
		all = append(all, copies...)
		if err != nil && k.IsLive(step) {
			first = cmp.Or(first, err)
		}
	}
	return all, first
}

// isHold reports whether a copy of a record keeps its daemon running, and lets other steps join it.
func (k *Keeper) isHold(copied Daemon) bool {
	return copied.PID != 0 && !copied.Closed && k.IsLive(copied.step())
}

// HasRecords reports whether a step's directory may still be needed to find a daemon.
func (k *Keeper) HasRecords(step string) bool {
	copies, err := List(k.Dir.Step(step))
	return len(copies) > 0 || err != nil
}

// Each GPU has two locks for its daemon. Neither is the lock of its mode, so a driver that
// hangs keeps no daemon from being stopped.
const (
	// recordsLock is held only to read and write holds, so that no step joins a daemon as its last holder leaves.
	recordsLock = "mps"
	// startLock is held while a daemon starts or stops. Only a step that has found no daemon waits for it.
	startLock = "start"
)

// lock waits, without using the CPU, for one kind of lock on all the devices. Unlock may be called twice.
func (k *Keeper) lock(ctx context.Context, kind string, devices []int) (unlock func(), err error) {
	call := timed.Start(func() (func(), error) { return k.lockWith(rundir.Lock, kind, devices) })
	if unlock, err = call.Wait(ctx); err != nil {
		crash.Go(func() {
			if late, err := call.Wait(context.Background()); err == nil {
				late()
			}
		})
	}
	return unlock, err
}

func (k *Keeper) lockWith(
	lock func(path string) (func(), error), kind string, devices []int,
) (unlock func(), err error) {
	var unlocks []func()
	unlock = sync.OnceFunc(func() {
		for _, one := range unlocks {
			one()
		}
	})
	if err := k.Dir.Create(); err != nil {
		return nil, err
	}
	for _, device := range devices {
		one, err := lock(k.Dir.File(fmt.Sprint(kind, device)))
		if err != nil {
			unlock()
			return nil, err
		}
		unlocks = append(unlocks, one)
	}
	return unlock, nil
}

// Remember lets the release find a daemon that our step holds, even if the records are removed.
func (k *Keeper) Remember(daemon Daemon) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.remembered = append(k.remembered, daemon)
}

func (k *Keeper) rememberedSteps() (steps []string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, d := range k.remembered {
		steps = append(steps, d.step())
	}
	return steps
}

func (k *Keeper) rememberedFor(step string) []Daemon {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(k.remembered), func(d Daemon) bool { return d.step() != step })
}
