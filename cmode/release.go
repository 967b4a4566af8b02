package cmode

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/timed"
)

// within shortens a timeout so that Slurm, which drains the node after slurmLimit, never
// does. Two such waits can follow each other: a job-wide claim and its undoing.
func within(timeout, slurmLimit time.Duration) time.Duration {
	if slurmLimit == 0 {
		return timeout
	}
	return min(timeout, slurmLimit*2/5)
}

func (n *Node) endTimeout() time.Duration {
	return within(n.settings.Timeout, n.settings.slurm.StepLimit)
}

// Deadlines returns how long a hook should wait for Start, Release and Mend. Each leaves
// the worker time to report its own timeout.
func (n *Node) Deadlines() (start, release, mend time.Duration) {
	deadline := func(slurmLimit time.Duration) time.Duration {
		return within(n.settings.Timeout, slurmLimit) + within(3*time.Second, slurmLimit/8)
	}
	return deadline(0), deadline(n.settings.slurm.StepLimit), deadline(n.settings.slurm.EpilogLimit)
}

// mending is the work on one GPU whose claims have died. Each GPU has its own, so that
// one that hangs holds up no other.
type mending struct {
	device int
	want   Mode
	call   *timed.Call[struct{}]
}

func (n *Node) startMending(device int, r *record, work func() error) mending {
	live, _ := n.state.split(r)
	return mending{device, r.wanted(live), startCall(work)}
}

// mend settles a locked GPU, if it still has a dead claim.
func (n *Node) mend(device int, unlock func()) error {
	defer unlock()
	r, err := n.state.load(device)
	if _, dead := n.state.split(r); len(dead) == 0 {
		return err
	}
	return n.settle(device, r, "")
}

func (n *Node) lockAndMend(device int) error {
	unlock, err := n.state.lock(device, unix.LOCK_EX)
	if err != nil {
		return err
	}
	return n.mend(device, unlock)
}

func waitAll(ctx context.Context, work []mending) (failures []error) {
	for _, m := range work {
		if _, err := m.call.Wait(ctx); err != nil {
			failures = append(failures, fmt.Errorf("cannot restore %s to %s: %w", devicePath(m.device), m.want, err))
		}
	}
	return failures
}

// Release puts back the GPUs of a step that is ending, which it knows by its Folder or,
// without one, by its numbers. It returns an error for each GPU that it leaves for later.
func (n *Node) Release(step Step) (failures []error) {
	ctx, stop := limit(n.endTimeout())
	defer stop()
	n.state.end(step)
	remembered := n.memory.ending(n.state)
	daemons := n.startStopping(n.state.isEnding)

	var work []mending
	for _, device := range slices.Sorted(maps.Keys(remembered)) {
		gpu := remembered[device]
		work = append(work, mending{device, gpu.wanted(gpu.Claims), startCall(func() error { return n.restore(device, gpu) })})
	}
	devices, err := n.state.recorded()
	if err != nil {
		failures = append(failures, err)
	}
	for _, device := range devices {
		// An unreadable record may well be another job's. The epilog reports it.
		r, _ := n.state.load(device)
		if remembered[device] == nil && r != nil && slices.ContainsFunc(r.Claims, func(c claim) bool { return n.state.isEnding(c.Folder) }) {
			work = append(work, n.startMending(device, r, func() error { return n.lockAndMend(device) }))
		}
	}
	failures = slices.Concat(failures, daemons(ctx), waitAll(ctx, work))
	n.state.sweep()
	return failures
}

// restore puts back a GPU that this process has claimed, whatever has become of the files.
func (n *Node) restore(device int, gpu *remembered) error {
	var r *record
	if n.state.create() == nil {
		if unlock, err := n.state.lock(device, unix.LOCK_EX); err == nil {
			defer unlock()
			r, _ = n.state.load(device)
		}
	}
	if r.mentions(gpu.ours.Folder) {
		return n.settle(device, r, "")
	}
	why := "end of " + gpu.ours.String()
	n.log(fmt.Sprintf("%s: %s has no record of its claim on %s: restoring from memory", why, n.state.dir, devicePath(device)))
	_ = n.stopDaemons(gpu.ours.Folder) // Release reports it
	live, _ := n.state.split(r)
	return n.change(device, &gpu.record, gpu.wanted(append(live, gpu.Claims...)), why)
}
