package cmode

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/timed"
)

// This file says when an MPS daemon stops: once no live step holds it.

// endedHolders returns the folders of ended steps that still hold a daemon with a GPU that is wanted.
func (n *Node) endedHolders(wanted func(mps.GPU) bool) []string {
	return slices.DeleteFunc(n.endedSteps(), func(folder string) bool {
		held, _ := mps.List(n.dir.Step(folder)) // the epilog reports that
		return !slices.ContainsFunc(held, func(d mps.Daemon) bool { return slices.ContainsFunc(d.GPUs, wanted) })
	})
}

// letGo ends the holds of ended steps. A daemon that has died under one is no failure of the node.
func (n *Node) letGo(folders []string) (deaths, failures []error) {
	var all []mps.Daemon
	for _, folder := range slices.Compact(slices.Sorted(slices.Values(folders))) {
		held := n.memory.daemonsIn(n.dir.Step(folder))
		if n.dir.Check() == nil {
			recorded, err := mps.List(n.dir.Step(folder))
			if err != nil {
				failures = append(failures, err)
			}
			held = append(held, recorded...)
		}
		for _, daemon := range held {
			if !slices.ContainsFunc(all, func(d mps.Daemon) bool { return d.Folder == daemon.Folder }) {
				all = append(all, daemon)
			}
		}
	}
	if len(all) == 0 {
		return nil, failures
	}
	limit := n.limits.ofDaemonStop()
	ctx, stop := timed.Limit(limit, fmt.Errorf("it did not end within %gs", limit.Seconds()))
	defer stop()
	calls := make([]*timed.Call[bool], len(all))
	for i, daemon := range all {
		calls[i] = timed.Start(func() (bool, error) { return n.leave(ctx, daemon) })
	}
	for i, daemon := range all {
		died, err := calls[i].Wait(ctx)
		if err != nil {
			failures = append(failures, fmt.Errorf("cannot stop an MPS daemon: process %d with %s: %w", daemon.PID, daemon.Folder, err))
		}
		if died {
			deaths = append(deaths, fmt.Errorf("the MPS daemon of job %d on %s has died, so programs that started since have not used MPS: "+
				"its logs may say why, and are kept if the job sets %s", daemon.Job(), strings.Join(fence.Paths(daemon.Devices()), ", "), mps.LogsVar))
		}
	}
	return deaths, failures
}

// leave removes the copies that ended steps have of a daemon's record, and stops the daemon if
// no live step has one.
func (n *Node) leave(ctx context.Context, daemon mps.Daemon) (died bool, err error) {
	unlock, err := n.lockDaemons(ctx, daemon.Devices())
	if err != nil && ctx.Err() != nil {
		return false, err
	}
	defer unlock() // after any other error, no step can take the locks and join either

	held, ended := false, []mps.Daemon{}
	for _, folder := range n.dir.StepsOf(daemon.Job()) {
		copied, err := daemon.CopyIn(n.dir.Step(folder))
		switch live := n.isLive(folder); {
		case live && err != nil:
			return false, err // that step may hold it
		case live && copied != nil:
			held = true
		case copied != nil:
			ended = append(ended, *copied)
		}
	}
	if len(ended) == 0 && len(n.memory.daemonsIn(daemon.Dir)) == 0 {
		return false, nil // another process has been here first
	}
	died = daemon.HasDied()
	if !held {
		if err := daemon.Stop(timed.Left(ctx), n.settings.NvidiaPath, n.log); err != nil {
			return died, err
		}
	}
	for _, copied := range ended {
		if err := copied.Forget(); err != nil {
			return died, err
		}
	}
	return died, nil
}

// mendDaemons is letGo where no user is left to tell.
func (n *Node) mendDaemons(folders []string) (failures []error) {
	deaths, failures := n.letGo(folders)
	for _, death := range deaths {
		n.log(death.Error())
	}
	return failures
}
