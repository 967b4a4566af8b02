package cmode

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
)

// This file is a launch's dealings with package mps, which starts and stops the daemons.

// findDaemons clears a group's GPUs of what ended steps have left, and returns the job's daemons.
func (n *Node) findDaemons(req stepRequest, g group) (mps.Holds, error) {
	devices := g.gpus.Devices()
	switch {
	case req.request.MPS && len(g.gpus.WithMIG()) > 0:
		return nil, errors.New("MIG is on, and the daemon is for whole GPUs: use a GPU without MIG, or ask for no mode")
	case req.request.MPS && req.sharedBy != "":
		return nil, fmt.Errorf("other jobs may share it (%s is set), and the daemon is for whole GPUs: "+
			"ask for those, and do not export that variable", req.sharedBy)
	}
	if failures := n.daemons.Mend(n.daemons.LeftOn(func(gpu nvidia.GPU) bool { return slices.Contains(devices, gpu.Device) })); failures != nil {
		return nil, failures[0]
	}
	return n.daemons.Of(req.step.Job, devices)
}

// withOneDaemon makes one group of all the tasks. Inside a script with mps, a step so gets one daemon
// on every node, as it does where the script runs. Daemons that have only some of its GPUs stay as they are.
func (n *Node) withOneDaemon(groups []group, step Step, gpus nvidia.GPUs) []group {
	running, _ := n.daemons.Of(step.Job, gpus.Devices()) // findDaemons reports that
	if len(groups) == 0 || len(running) > 0 && !running[0].HasAll(gpus.Devices()) {
		return groups
	}
	all := group{gpus: gpus}
	for _, g := range groups {
		all.tasks = append(all.tasks, g.tasks...)
	}
	return []group{all}
}

// holdDaemon has the first task of a group join the job's daemon, or start one. The GPUs are exclusive by now.
func (n *Node) holdDaemon(ctx context.Context, req stepRequest, g group, tasks Tasks) (*mps.Daemon, string, error) {
	folder, _ := req.folder() // the claim has made it
	wanted := mps.New(n.dir.Step(folder), req.step.Job, g.gpus, req.unfenced)
	wanted.Named = len(g.gpus) == req.gpuCount
	held, err := tasks.StartDaemon(g.tasks[0], wanted, timed.Left(ctx))
	if err != nil {
		return nil, "", err
	}
	n.daemons.Remember(held.Daemon)
	return &held.Daemon, held.Warning, nil
}

// withJobsDaemon is for a step without a request. Its programs could not use the GPUs of a
// daemon in any other way. It does not hold the daemon.
func (n *Node) withJobsDaemon(results []Result, step Step, grant Grant, facts fence.Facts) []Result {
	if grant.pipes != "" && !mps.IsOurs(grant.pipes) {
		return results
	}
	daemons, _ := n.daemons.Of(step.Job, fence.Union(facts.Tasks).Usable) // the end of the step that holds it reports that
	for i, task := range facts.Tasks {
		results[i].Client, results[i].Notice = pickDaemon(daemons, task.Usable, facts.Granted, grant.pipes)
	}
	return results
}

// pickDaemon returns the daemon for a task that can use these devices. If its GPUs have daemons
// but none can serve it, it returns a warning.
func pickDaemon(daemons mps.Holds, usable, granted []int, inherited string) (client *mps.Client, warning string) {
	for _, daemon := range daemons {
		gpus := slices.DeleteFunc(slices.Clone(daemon.GPUs), func(gpu nvidia.GPU) bool {
			return !slices.Contains(usable, gpu.Device) || (daemon.Unfenced && !slices.Contains(granted, gpu.Index))
		})
		// A client sees no GPU beyond its daemon's, so the task would lose the others.
		servesAll := len(gpus) >= min(len(usable), len(granted))
		switch {
		case len(gpus) == 0:
		case daemon.Died:
			warning = "the job's MPS daemon has died, and CUDA may find its GPUs busy: wait until the job's other steps have ended, and then ask for shared"
		case servesAll || daemon.TasksPipes() == inherited || daemon.Pipes() == inherited:
			return daemon.Client(gpus), ""
		default:
			warning = "no MPS daemon of the job has all of this step's GPUs, so CUDA will find some busy: " +
				"take the GPUs of one daemon, as with --gres=gpu:1, or give --gpu_cmode=mps to sbatch"
		}
	}
	return nil, warning
}
