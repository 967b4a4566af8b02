package cmode

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// Mend is a job's epilog: it puts back every GPU that has a dead claim, whoever's it was.
// It returns an error for each GPU that it could not, and says whether to drain the node.
//
// Where the driver last hung over another job's claim, Mend tries again but does not wait.
// Then rest is not nil, and the caller calls it once the job no longer waits for the caller.
func (n *Node) Mend(job uint32) (failures []error, drain bool, rest func()) {
	ctx, stop := limit(within(n.settings.Timeout, n.settings.slurm.EpilogLimit))
	defer stop()
	devices, err := n.state.recorded()
	if err == nil {
		err = errors.Join(n.state.remove(n.state.notePath(job, false)), n.state.remove(n.state.notePath(job, true)))
	}
	if err != nil {
		return []error{err}, false, nil
	}
	daemons := n.startStopping(func(string) bool { return true })

	var work, background []mending
	for _, device := range devices {
		r, err := n.state.load(device)
		if err != nil {
			failures = append(failures, err)
		}
		_, dead := n.state.split(r)
		if len(dead) == 0 {
			continue
		}
		if slices.ContainsFunc(dead, func(c claim) bool { return c.Job == job }) {
			work = append(work, n.startMending(device, r, func() error { return n.lockAndMend(device) }))
			continue
		}
		unlock, err := n.state.lock(device, unix.LOCK_EX|unix.LOCK_NB)
		if err != nil {
			continue // whoever holds the lock will settle the GPU, or is stuck
		}
		if r, _ = n.state.load(device); r == nil {
			unlock()
			continue
		}
		hung := r.Confirmed == "" && r.Failure == ""
		m := n.startMending(device, r, func() error { return n.mend(device, unlock) })
		if hung && !n.settings.Drain {
			n.log(fmt.Sprintf("end of %s: %s (%s): trying again to restore %s, in the background",
				dead[len(dead)-1], r.UUID, devicePath(device), m.want))
			background = append(background, m)
		} else {
			work = append(work, m)
		}
	}
	failures = slices.Concat(failures, daemons(ctx), waitAll(ctx, work))
	n.state.sweep()
	if len(background) > 0 {
		rest = func() {
			ctx, stop := limit(n.settings.Timeout)
			defer stop()
			waitAll(ctx, background)
			n.state.sweep()
		}
	}
	return failures, n.settings.Drain && len(failures) > 0, rest
}

// mendOwn puts back what earlier steps have left on the GPUs of a step that claims none.
// It touches the driver only if there is something, and the step runs whatever happens.
func (l *launching) mendOwn() {
	positions, _ := parseList(l.Grant.list)
	fenced := l.own.fenced() || l.union.fenced() ||
		l.settings.slurm.Constrained && (l.ID == externStep || len(l.union.usable) <= len(positions))
	ctx, stop := limit(l.endTimeout())
	defer stop()
	devices, _ := l.state.recorded()
	var work []mending
	for _, device := range devices {
		r, _ := l.state.load(device)
		if _, dead := l.state.split(r); len(dead) == 0 {
			continue
		}
		if fenced && slices.Contains(l.union.usable, device) || !fenced && slices.Contains(positions, l.likelyIndex(device, r)) {
			work = append(work, l.startMending(device, r, func() error { return l.lockAndMend(device) }))
		}
	}
	for _, err := range waitAll(ctx, work) {
		l.log(fmt.Sprintf("before %s: %v", l.Step, err))
	}
	if len(work) > 0 {
		l.state.sweep()
	}
}
