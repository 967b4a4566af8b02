package cmode

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/timed"
)

// This file says when an MPS daemon starts and stops. Package mps knows how.

// startDaemon gives a group that has its GPUs a daemon: its own, or its outer step's.
func (n *Node) startDaemon(ctx context.Context, o order, g group, got claimed, tasks Tasks) (*mps.Client, error) {
	var gpus []mps.GPU
	for _, gpu := range g.gpus {
		gpus = append(gpus, mps.GPU{Device: gpu.Device, Index: gpu.Index, UUID: gpu.UUID})
	}
	if got.guestOf != "" {
		daemon, err := n.daemonFor(got.guestOf, g.gpus.Devices()...)
		if err != nil {
			return nil, err
		}
		if daemon == nil {
			return nil, errors.New("the MPS daemon of the job's script has not started")
		}
		_, err = tasks.StartDaemon(g.tasks[0], *daemon, timed.Left(ctx))
		return daemon.Client(gpus), err
	}
	folder, _ := o.folder() // the claim has made it
	daemon, err := tasks.StartDaemon(g.tasks[0], mps.New(n.dir.Step(folder), o.step.Job, gpus, o.unfenced), timed.Left(ctx))
	if err != nil {
		return nil, err
	}
	n.memory.addDaemon(daemon)
	return daemon.Client(gpus), nil
}

// daemonFor returns a step's daemon that has all of the devices, or nil.
func (n *Node) daemonFor(folder string, devices ...int) (*mps.Daemon, error) {
	daemons, err := mps.List(n.dir.Step(folder))
	for _, daemon := range daemons {
		if daemon.UsesAll(devices...) {
			return &daemon, nil
		}
	}
	return nil, err
}

// withInheritedDaemon is for a step without a request inside a script that has a daemon. Its
// programs have inherited the daemon, and would count its GPUs wrongly.
func (n *Node) withInheritedDaemon(results []Result, step Step, grant Grant, facts fence.Facts) []Result {
	if !mps.IsOurs(grant.pipes) {
		return results
	}
	for _, daemon := range n.daemonsOf(step.Job) {
		for i, task := range facts.Tasks {
			gpus := slices.DeleteFunc(slices.Clone(daemon.GPUs), func(gpu mps.GPU) bool {
				return !slices.Contains(task.Usable, gpu.Device) || (daemon.Unfenced && !slices.Contains(facts.Granted, gpu.Index))
			})
			if daemon.Pipes() == grant.pipes && len(gpus) > 0 {
				results[i].Client = daemon.Client(gpus)
			}
		}
	}
	return results
}

// daemonsOf returns the daemons of a job's live steps.
func (n *Node) daemonsOf(job uint32) (all []mps.Daemon) {
	for _, folder := range n.dir.Steps() {
		if strings.HasPrefix(folder, fmt.Sprint(job, ".")) && n.isLive(folder) {
			daemons, _ := mps.List(n.dir.Step(folder)) // the step's end reports that
			all = append(all, daemons...)
		}
	}
	return all
}

// stopDaemons ends the daemons of ended steps.
func (n *Node) stopDaemons(folders []string) (failures []error) {
	var all []mps.Daemon
	for _, folder := range slices.Compact(slices.Sorted(slices.Values(folders))) {
		daemons := n.memory.daemonsIn(n.dir.Step(folder))
		if n.dir.Check() == nil {
			recorded, err := mps.List(n.dir.Step(folder))
			if err != nil {
				failures = append(failures, err)
			}
			daemons = append(daemons, recorded...)
		}
		for _, daemon := range daemons {
			if !slices.ContainsFunc(all, func(d mps.Daemon) bool { return d.Folder == daemon.Folder }) {
				all = append(all, daemon)
			}
		}
	}
	if err := mps.Stop(all, n.limits.ofDaemonStop(), n.settings.NvidiaPath, n.log); err != nil {
		failures = append(failures, fmt.Errorf("cannot stop an MPS daemon: %w", err))
	}
	return failures
}
