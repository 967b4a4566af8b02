package cmode

import (
	"context"
	"slices"

	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
)

// This file is a launch's dealings with package mps, which starts and stops the daemons.

// findDaemons clears a group's GPUs of what ended steps have left, and returns the job's daemons.
func (l *launch) findDaemons(g *group) (mps.Holds, error) {
	devices := g.gpus.Devices()
	isGroups := func(gpu nvidia.GPU) bool { return slices.Contains(devices, gpu.Device) }
	if failures := l.node.daemons.Repair(l.node.daemons.LeftOn(isGroups)); failures != nil {
		return nil, failures[0]
	}
	return l.node.daemons.Of(l.step.Job, devices)
}

// withOneDaemon makes one group of all the tasks. A step inside a script with mps then gets one daemon on every node,
// as it does on the script's node. If daemons already run on only some of the step's GPUs, the groups stay as they are.
func (l *launch) withOneDaemon(groups []*group) []*group {
	gpus := l.OfStep()
	running, _ := l.node.daemons.Of(l.step.Job, gpus.Devices()) // findDaemons reports the error
	if len(groups) == 0 || len(running) > 0 && !running[0].HasAll(gpus.Devices()) {
		return groups
	}
	all := &group{gpus: gpus}
	for _, g := range groups {
		all.tasks = append(all.tasks, g.tasks...)
	}
	return []*group{all}
}

// holdDaemon has the first task of a group join the job's daemon, or start one. The GPUs are exclusive by now.
func (l *launch) holdDaemon(ctx context.Context, g *group) (*mps.Daemon, string, error) {
	dir, _ := l.dir() // the claim has made it
	wanted := mps.New(l.node.Store.Dir.Step(dir), l.step.Job, g.gpus, l.NoDeviceCgroup)
	wanted.Named = len(g.gpus) == len(l.Numbers())
	held, err := l.tasks.StartDaemon(g.tasks[0], wanted, timed.Left(ctx))
	if err != nil {
		return nil, "", err
	}
	l.node.daemons.Remember(held.Daemon)
	return &held.Daemon, held.Warning, nil
}

// offerJobsDaemon gives the job's daemon to tasks that have no request of their own. A GPU with a daemon
// is exclusive, so their programs could not use that GPU in any other way.
func (l *launch) offerJobsDaemon(results []Result, inherited string) {
	if l.Priority == decide.Required && l.Asks() || inherited != "" && !mps.IsOurs(inherited) {
		return
	}
	// A record that cannot be read is reported at the end of the step that it belongs to.
	daemons, _ := l.node.daemons.Of(l.step.Job, l.node.cards().Own.Usable)
	for i, task := range l.Tasks {
		if results[i].Client == nil && results[i].Err == nil {
			results[i].Client, results[i].Notice = daemons.Pick(task.Usable, len(l.Numbers()), l.Includes, inherited)
		}
	}
}
