package cmode

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// mending is the work on one GPU whose claims have died. Each GPU has its own, so that
// one that hangs holds up no other.
type mending struct {
	device int
	want   Mode
	*task[struct{}]
}

func (n *Node) startMending(device int, r *record, lockFlags int) mending {
	live, _ := n.state.split(r)
	return mending{device, r.wanted(live), start(n.settings.Timeout, func() (struct{}, error) {
		return struct{}{}, n.mend(device, lockFlags)
	})}
}

func (n *Node) mend(device, lockFlags int) error {
	unlock, err := n.state.lock(device, lockFlags)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil
	} else if err != nil {
		return err
	}
	defer unlock()
	r, err := n.state.load(device)
	if _, dead := n.state.split(r); len(dead) == 0 {
		return err
	}
	return n.settle(device, r, "")
}

func waitAll(work []mending) (failures []error) {
	for _, m := range work {
		if _, err := m.wait(); err != nil {
			failures = append(failures, fmt.Errorf("cannot restore %s to %s: %w", devicePath(m.device), m.want, err))
		}
	}
	return failures
}

// Release puts back the GPUs of a step whose slurmstepd has given up its lock. It returns
// an error for each GPU that it leaves to the epilog.
func (n *Node) Release(step Step) []error {
	devices, err := n.state.recorded()
	if err != nil {
		return []error{err}
	}
	var work []mending
	for _, device := range devices {
		// An unreadable record may well be another job's. The epilog reports it.
		r, _ := n.state.load(device)
		if r != nil && slices.ContainsFunc(r.Claims, func(c claim) bool { return c.Folder == step.Folder }) {
			work = append(work, n.startMending(device, r, unix.LOCK_EX))
		}
	}
	failures := waitAll(work)
	n.state.sweep()
	return failures
}

// Mend is a job's epilog: it puts back every GPU that has a dead claim, whoever's it was.
// It returns an error for each GPU that it could not, and says whether to drain the node.
//
// Where the driver last hung over another job's claim, Mend tries again but does not wait.
// Then rest is not nil, and the caller calls it once the job no longer waits for the caller.
func (n *Node) Mend(job uint32) (failures []error, drain bool, rest func()) {
	devices, err := n.state.recorded()
	if err == nil {
		err = n.state.remove(n.state.notePath(job))
	}
	if err != nil {
		return []error{err}, false, nil
	}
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
		ours := slices.ContainsFunc(dead, func(c claim) bool { return c.Job == job })
		// Whoever holds the lock will settle the GPU, or is stuck. Only a site that
		// drains needs to wait and see which.
		lockFlags := unix.LOCK_EX | unix.LOCK_NB
		if ours && n.settings.Drain {
			lockFlags = unix.LOCK_EX
		}
		m := n.startMending(device, r, lockFlags)
		if hung := r.Confirmed == "" && r.Failure == ""; hung && !ours && !n.settings.Drain {
			n.log(fmt.Sprintf("end of %s: %s (%s): trying again to restore %s, in the background",
				dead[len(dead)-1], r.UUID, devicePath(device), m.want))
			background = append(background, m)
		} else {
			work = append(work, m)
		}
	}
	failures = append(failures, waitAll(work)...)
	n.state.sweep()
	if len(background) > 0 {
		rest = func() {
			waitAll(background)
			n.state.sweep()
		}
	}
	return failures, n.settings.Drain && len(failures) > 0, rest
}
