package cmode

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// gpu-cmode reset never makes a GPU stricter under a running job. It cannot tell which GPUs such a job
// has, so it leaves "dueN" for each GPU that it would have changed, and "keepID" for each running job.
// "dueN" says only that the GPU is owed a reset. What that reset does is decided when it is made.

// dueChange is the content of "dueN". Version 0.2.0 also wrote a mode there, which we ignore.
type dueChange struct {
	Version int `json:"version"`
	Index   int `json:"index"` // in NVML's order, outside any fence
}

// Valid implements rundir.Content.
func (*dueChange) Valid() bool { return true }

// dues is those files. spank/state.c looks for the same names.
type dues struct {
	dir       rundir.Dir
	jobsShare bool // two jobs may have one GPU, so a new job does not show that the old ones have left it
}

func (ds dues) path(device int) string { return ds.dir.File(fmt.Sprint("due", device)) }

func (ds dues) keepPath(job uint32) string { return ds.dir.File(fmt.Sprint("keep", job)) }

// all returns the changes by device. One that cannot be read is left out, and the next reset writes it again.
func (ds dues) all() map[int]dueChange {
	changes := map[int]dueChange{}
	if ds.dir.Check() != nil {
		return nil
	}
	devices, _ := rundir.Numbered(string(ds.dir), "due")
	for _, device := range devices {
		var change dueChange
		if found, _ := rundir.Read(ds.path(device), &change); found {
			changes[device] = change
		}
	}
	return changes
}

// postpone writes keepID before dueN. In the other order, a step of a running job could make the change.
func (ds dues) postpone(card nvidia.GPU, jobs []uint32) error {
	for _, job := range jobs {
		if err := os.WriteFile(ds.keepPath(job), nil, 0o600); err != nil {
			return err
		}
	}
	return rundir.Write(ds.path(card.Device), &dueChange{rundir.Version, card.Index})
}

func (ds dues) has(device int) bool {
	_, isDue := ds.all()[device]
	return isDue
}

// kept returns the jobs that were running at a reset, and still are.
func (ds dues) kept() []int {
	jobs, _ := rundir.Numbered(string(ds.dir), "keep")
	return jobs
}

// waitFor reports whether the changes on a job's GPUs must wait, since a job from before the reset may be using those GPUs.
func (ds dues) waitFor(job uint32) bool {
	kept := ds.kept()
	return slices.Contains(kept, int(job)) || ds.jobsShare && len(kept) > 0
}

// resetTo is the rule for a reset of a GPU that is in mode now. restore is the mode in its record, if it
// has one, and held says that a live step has claimed it. It returns the mode for the GPU once no step
// holds it, and the looser one, if any, that a running job must keep.
func resetTo(site config.Default, now, restore nvidia.Mode, held bool) (target, kept nvidia.Mode) {
	kept = cmp.Or(restore, now)
	target = site.Or(kept)
	if !held && kept.StricterThan(now) {
		kept = now // a restore has failed, and the next job has begun in this mode
	}
	if !target.StricterThan(kept) {
		return target, ""
	}
	return target, kept
}

// reset gives a card the mode of its live claims or else the default, even if no claim has ended.
// running returns the jobs that may be using it.
func (n *Node) reset(card nvidia.GPU, running func() []uint32) error {
	r, unlock, err := n.lockRecord(card.Device, false)
	defer unlock()
	if err != nil && !errors.Is(err, unix.ENOSPC) { // if /run has no room for the lock's file, no step has ever claimed the GPU
		return err
	}
	site := n.settings.Default
	if n.cards().IsUnmanaged(card.Device) {
		site = config.Previous // all that is left to do there is to undo a change of our own
	}
	if r == nil && (card.MIG || site == config.Previous) {
		return rundir.Remove(n.dues.path(card.Device))
	}
	r = cmp.Or(r, &record{UUID: card.UUID})
	if card.MIG || r.UUID != card.UUID {
		return n.putBack(card.Device, r) // putBack drops the record of a card that has been replaced
	}
	now, err := n.driver.Mode(card.UUID)
	if err != nil {
		return err
	}
	live, _ := n.steps.split(r)
	target, kept := resetTo(site, now, r.Restore, len(live) > 0)
	if kept != "" && len(running()) > 0 {
		if err := n.dues.postpone(card, running()); err != nil {
			return err
		}
		n.log(fmt.Sprintf("reset: %s (%s): stays %s for the jobs that run now, and is %s for later ones", card.UUID, nvidia.Path(card.Device), kept, target))
		if r.Restore == kept {
			return n.putBack(card.Device, r)
		}
		// The record, if there is one, keeps the mode to restore. deadClaims takes the GPU's mode from
		// the claims, and one that has failed names a mode that the GPU never had.
		for i := range r.Claims {
			r.Claims[i].Mode = kept
		}
		return n.records.store(card.Device, r)
	}
	r.Restore = target
	if err := n.putBack(card.Device, r); err != nil {
		return err
	}
	return rundir.Remove(n.dues.path(card.Device))
}

// makeDueChange makes a postponed reset. The caller knows that no job from before the reset uses this GPU.
func (n *Node) makeDueChange(device int, due dueChange) error {
	card, err := n.lookup.At(device, n.guessIndex(device, &record{Index: &due.Index}))
	if err != nil {
		return err
	}
	return n.reset(card, func() []uint32 { return nil })
}

// deadClaims returns those that a step or an epilog should repair. If a reset has left the GPU too loose
// for the jobs that were running then, the repair waits with the reset, unless the claim is of such a job.
func (n *Node) deadClaims(device int, r *record) []claim {
	live, dead := n.steps.split(r)
	isKept := func(c claim) bool { return slices.Contains(n.dues.kept(), int(c.Job)) }
	if len(dead) > 0 && r.wanted(live).StricterThan(r.wanted(r.Claims)) && n.dues.has(device) && !slices.ContainsFunc(dead, isKept) {
		return nil
	}
	return dead
}
