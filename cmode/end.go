package cmode

import (
	"slices"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/reconcile"
)

// Release puts back the GPUs that an ending step has claimed. It returns an error for each GPU that
// it leaves for later, and for each MPS daemon that has died under the step.
func (n *Node) Release(step claims.Step) (failures []error) {
	ctx, stop := n.timeouts.end.start()
	defer stop()
	n.Store.EndStep(step)
	deaths, notStopped := n.daemons.ReleaseWhere(n.Store.IsEnding)
	failures = slices.Concat(deaths, notStopped)
	if err := n.Store.Dir.Check(); err != nil {
		return append(failures, err)
	}
	// A record that cannot be read may be another job's, so only the epilog reports it.
	own, _ := n.withDeadClaim(func(c claims.Claim) bool { return n.Store.IsEnding(c.Dir) && !n.Store.IsLeftBehind(c) })
	attempts := attemptsFor(own, reconcile.Occasion{MayTighten: reconcile.Always})
	return append(failures, failuresOf(n.putBack(ctx, attempts))...)
}

// EndJob is a job's epilog. It stops the job's MPS daemons, and puts back the GPUs that its steps have
// not. It returns an error for each GPU or daemon that is left, and whether to drain the node.
func (n *Node) EndJob(job uint32) (failures []error, drain bool) {
	ctx, stop := n.timeouts.epilog.start()
	defer stop()
	if err := n.Store.RemoveNote(job); err != nil {
		return []error{err}, false
	}
	failures = n.daemons.Repair(n.daemons.LeftAfter(job))

	own, unreadable := n.withDeadClaim(func(c claims.Claim) bool { return c.Job == job && !n.Store.IsLeftBehind(c) })
	attempts := attemptsFor(own, reconcile.Occasion{MayTighten: reconcile.Always, Retests: true})
	if n.settings.Drain {
		// Another job may be using those GPUs by now, so they become no stricter.
		others := attemptsFor(n.leftByOthers(own), reconcile.Occasion{MayTighten: reconcile.Never, Retests: true})
		attempts = append(attempts, others...)
	}
	failures = slices.Concat(failures, unreadable, failuresOf(n.putBack(ctx, attempts)))
	drain = n.settings.Drain && len(failures) > 0
	n.Store.LeaveBehind(job)

	// If this was the last job from before a reset, the pending resets can be made. A GPU that stays less
	// strict than the default fails no job, so these failures drain no node.
	if n.Store.UnmarkRunningAtReset(job) && !n.slurm.JobsCanShareGPUs() {
		pending := attemptsFor(n.Store.PendingDevices(), reconcile.Occasion{Resets: true, MayTighten: reconcile.Always})
		failures = append(failures, failuresOf(n.putBack(ctx, pending))...)
	}
	return failures, drain
}

// leftByOthers returns the GPUs, other than these, that have a dead claim and that no step holds.
func (n *Node) leftByOthers(own []int) []int {
	all, _ := n.withDeadClaim(anyClaim)
	return slices.DeleteFunc(all, func(device int) bool {
		record, _ := n.Store.Load(device)
		live, _ := n.Store.Split(record)
		return live != nil || slices.Contains(own, device)
	})
}
