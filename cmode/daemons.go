package cmode

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/timed"
)

// This file says when an MPS daemon starts and stops. Package mps knows how.

// serveAll gives each group that has its GPUs a daemon: its own, or its outer step's.
func (l *launching) serveAll(groups []*group) {
	var wait sync.WaitGroup
	for _, g := range groups {
		if g.owner == "" {
			continue
		}
		wait.Add(1)
		go func() {
			defer wait.Done()
			daemon, err := l.serve(g)
			for _, t := range g.tasks {
				if err != nil {
					l.fail(t, devicePath(g.whole[0]), err)
				} else {
					t.Client = daemon.Client(mpsGPUs(t.gpus))
				}
			}
		}()
	}
	wait.Wait()
}

func (l *launching) serve(g *group) (mps.Daemon, error) {
	leader, dir := g.tasks[0], l.state.stepDir(g.owner)
	if strings.HasPrefix(g.owner, l.prefix()) {
		daemon, err := leader.Serve(mps.New(dir, l.Job, mpsGPUs(leader.gpus), l.unfenced))
		if err == nil {
			l.memory.mu.Lock()
			defer l.memory.mu.Unlock()
			l.memory.daemons = append(l.memory.daemons, daemon)
		}
		return daemon, err
	}
	if daemon, ok := mps.Serving(dir, g.whole); ok {
		return leader.Serve(daemon)
	}
	return mps.Daemon{}, errors.New("the MPS daemon of the job's script has not started")
}

func mpsGPUs(gpus listing) (all []mps.GPU) {
	for _, gpu := range gpus {
		all = append(all, mps.GPU{Device: gpu.Device, Index: gpu.index, UUID: gpu.UUID})
	}
	return all
}

// joinInherited handles a step without a request inside a script that has a daemon. Its
// programs have inherited the daemon, and would count its GPUs wrongly.
func (l *launching) joinInherited() {
	if l.Pipes == "" {
		return
	}
	positions, _ := parseList(l.Grant.list)
	for _, daemon := range l.daemonsOf(l.Job) {
		for _, t := range l.tasks {
			gpus := slices.DeleteFunc(slices.Clone(daemon.GPUs), func(gpu mps.GPU) bool {
				return !slices.Contains(t.usable, gpu.Device) || daemon.Unfenced && !slices.Contains(positions, gpu.Index)
			})
			if daemon.Pipes() == l.Pipes && len(gpus) > 0 {
				t.Client = daemon.Client(gpus)
			}
		}
	}
}

// daemonsOf returns the daemons of a job's live steps.
func (n *Node) daemonsOf(job uint32) (daemons []mps.Daemon) {
	devices, _ := n.state.recorded()
	for _, device := range devices {
		r, _ := n.state.load(device)
		live, _ := n.state.split(r)
		for _, c := range live {
			if c.Job == job {
				daemons = append(daemons, mps.List(n.state.stepDir(c.Folder))...)
			}
		}
	}
	return daemons
}

// stopDaemons ends the daemons of an ended step, if it has any. Each of the step's GPUs
// calls it, and all wait for the first.
func (n *Node) stopDaemons(folder string) error {
	stop, _ := n.memory.stops.LoadOrStore(folder, sync.OnceValue(func() error {
		dir := n.state.stepDir(folder)
		var daemons []mps.Daemon
		if n.state.check() == nil {
			daemons = mps.List(dir)
		}
		n.memory.mu.Lock()
		for _, daemon := range n.memory.daemons {
			if daemon.Dir == dir && !slices.ContainsFunc(daemons, func(d mps.Daemon) bool { return d.Folder == daemon.Folder }) {
				daemons = append(daemons, daemon)
			}
		}
		n.memory.mu.Unlock()
		// The restore comes after this, and needs time too.
		return mps.Stop(daemons, within(n.endTimeout(), n.settings.slurm.EpilogLimit)/2, n.settings.NvidiaPath, n.log)
	}))
	return stop.(func() error)()
}

// startStopping stops the daemons of those ended steps that it is told to, even if their GPUs are stuck.
func (n *Node) startStopping(which func(folder string) bool) (wait func(context.Context) []error) {
	calls := map[string]*timed.Call[struct{}]{}
	folders := n.state.endedSteps()
	for _, gpu := range n.memory.ending(n.state) {
		folders = append(folders, gpu.ours.Folder)
	}
	for _, folder := range folders {
		if which(folder) && calls[folder] == nil {
			calls[folder] = startCall(func() error { return n.stopDaemons(folder) })
		}
	}
	return func(ctx context.Context) (failures []error) {
		for _, call := range calls {
			if _, err := call.Wait(ctx); err != nil {
				failures = append(failures, fmt.Errorf("cannot stop an MPS daemon: %w", err))
			}
		}
		return failures
	}
}
