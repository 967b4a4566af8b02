package cmode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// This file says when a step starts or joins an MPS daemon. Package mps knows how.
//
// A daemon belongs to a job. A step holds it by a copy of its record in the step's folder, and
// the last one to let go stops it. Both happen under the daemon locks of the GPUs concerned.

// lockDaemons takes those locks. They come before any GPU's own lock, and are not the same, so
// that a driver that hangs keeps no daemon from being stopped.
func (n *Node) lockDaemons(ctx context.Context, devices []int) (unlock func(), err error) {
	var held []func()
	unlock = func() {
		for _, release := range held {
			release()
		}
		held = nil
	}
	if err := n.dir.Create(); err != nil {
		return unlock, err
	}
	for len(held) < len(devices) {
		release, err := rundir.TryLock(n.dir.File(fmt.Sprint("mps", devices[len(held)])))
		switch {
		case err == nil:
			held = append(held, release)
		case errors.Is(err, rundir.ErrBusy) && ctx.Err() == nil:
			time.Sleep(2 * time.Millisecond)
		default:
			unlock()
			return unlock, cmp.Or(context.Cause(ctx), err)
		}
	}
	return unlock, nil
}

// jobsDaemon is a daemon that has started, and that live steps hold.
type jobsDaemon struct {
	mps.Daemon
	*service
}

type jobsDaemons []jobsDaemon

// daemonsIn returns the daemons that any of these steps holds, and an error if there may be more.
func (n *Node) daemonsIn(folders []string) (all jobsDaemons, first error) {
	for _, folder := range folders {
		if !n.isLive(folder) {
			continue
		}
		held, err := mps.List(n.dir.Step(folder))
		first = cmp.Or(first, err)
		for _, daemon := range slices.DeleteFunc(held, func(d mps.Daemon) bool { return d.Starting || d.PID == 0 }) {
			i := slices.IndexFunc(all, func(d jobsDaemon) bool { return d.Folder == daemon.Folder })
			if i < 0 {
				i, all = len(all), append(all, jobsDaemon{daemon, &service{died: daemon.HasDied()}})
			}
			if strings.Contains(folder, ".batch.") || strings.Contains(folder, ".interactive.") {
				all[i].byScript = true
			} else {
				all[i].bySteps = true
			}
		}
	}
	return all, first
}

// on returns the daemon that has a GPU. Its service is nil if there is none.
func (all jobsDaemons) on(device int) jobsDaemon {
	if i := slices.IndexFunc(all, func(d jobsDaemon) bool { return slices.Contains(d.Devices(), device) }); i >= 0 {
		return all[i]
	}
	return jobsDaemon{}
}

// findDaemons clears a group's GPUs of what ended steps have left, and returns the job's daemons.
// For a step that asks for mps, none starts or stops on those GPUs until it calls unlock.
func (n *Node) findDaemons(ctx context.Context, o order, g group) (daemons jobsDaemons, unlock func(), err error) {
	devices, unlock := g.gpus.Devices(), func() {}
	switch {
	case o.request.MPS && len(g.gpus.WithMIG()) > 0:
		return nil, nil, errors.New("MIG is on, and the daemon is for whole GPUs: use a GPU without MIG, or ask for no mode")
	case o.request.MPS && o.sharedBy != "":
		return nil, nil, fmt.Errorf("other jobs may share it (%s is set), and the daemon is for whole GPUs: "+
			"ask for those, and do not export that variable", o.sharedBy)
	}
	if failures := n.mendDaemons(n.endedHolders(func(gpu mps.GPU) bool { return slices.Contains(devices, gpu.Device) })); failures != nil {
		return nil, nil, failures[0]
	}
	if o.request.MPS {
		if unlock, err = n.lockDaemons(ctx, devices); err != nil {
			return nil, nil, err
		}
	}
	if daemons, err = n.daemonsIn(n.dir.StepsOf(o.step.Job)); err != nil {
		unlock()
	}
	return daemons, unlock, err
}

// holdDaemon gives a group that has its GPUs the job's daemon, or else a new one. It calls
// unlock as soon as the step holds it.
func (n *Node) holdDaemon(ctx context.Context, o order, g group, jobs jobsDaemon, tasks Tasks, unlock func()) (*mps.Client, string, error) {
	var gpus []mps.GPU
	for _, gpu := range g.gpus {
		gpus = append(gpus, mps.GPU{Device: gpu.Device, Index: gpu.Index, UUID: gpu.UUID})
	}
	folder, _ := o.folder() // the claim has made it
	if jobs.service != nil {
		jobs.Dir = n.dir.Step(folder)
		if err := n.memory.hold(jobs.Daemon); err != nil {
			return nil, "", err
		}
		unlock()
		joined, err := tasks.StartDaemon(g.tasks[0], jobs.Daemon, timed.Left(ctx))
		return jobs.Client(gpus), joined.Warning, err
	}
	started, err := tasks.StartDaemon(g.tasks[0], mps.New(n.dir.Step(folder), o.step.Job, gpus, o.unfenced), timed.Left(ctx))
	if started.PID != 0 { // else no daemon has been tried
		n.countStart(g.gpus.Devices(), o.step.Job, err == nil)
	}
	if err != nil {
		return nil, "", err
	}
	return started.Client(gpus), started.Warning, n.memory.hold(started.Daemon)
}

// withJobsDaemon is for a step without a request. Its programs could not use the GPUs of a
// daemon in any other way. It does not hold the daemon.
func (n *Node) withJobsDaemon(results []Result, step Step, grant Grant, facts fence.Facts) []Result {
	if grant.pipes != "" && !mps.IsOurs(grant.pipes) {
		return results
	}
	daemons, _ := n.daemonsIn(n.dir.StepsOf(step.Job)) // the end of the step that holds it reports that
	for _, daemon := range daemons {
		for i, task := range facts.Tasks {
			gpus := slices.DeleteFunc(slices.Clone(daemon.GPUs), func(gpu mps.GPU) bool {
				return !slices.Contains(task.Usable, gpu.Device) || (daemon.Unfenced && !slices.Contains(facts.Granted, gpu.Index))
			})
			// A client sees no GPU beyond its daemon's.
			servesAll := len(gpus) >= min(len(task.Usable), len(facts.Granted))
			if len(gpus) > 0 && !daemon.died && (servesAll || daemon.Pipes() == grant.pipes) {
				results[i].Client = daemon.Client(gpus)
			}
		}
	}
	return results
}
