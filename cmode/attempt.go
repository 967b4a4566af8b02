package cmode

import (
	"context"
	"fmt"
	"slices"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/reconcile"
	"gpu_cmode/internal/timed"
)

// attempt is one try to put one GPU back into the mode that it should have, and the result of that try.
type attempt struct {
	device int
	reconcile.Occasion

	reconcile.Outcome
	err error
}

func attemptsFor(devices []int, occasion reconcile.Occasion) (attempts []attempt) {
	for _, device := range devices {
		attempts = append(attempts, attempt{device: device, Occasion: occasion})
	}
	return attempts
}

// failure returns the message for an attempt that has failed, or nil.
func (a attempt) failure() error {
	if a.err == nil {
		return nil
	}
	return fmt.Errorf("cannot restore %s to %s: %w", nvidia.Path(a.device), a.Mode, a.err)
}

func failuresOf(attempts []attempt) (failures []error) {
	for _, a := range attempts {
		if a.err != nil {
			failures = append(failures, a.failure())
		}
	}
	return failures
}

// putBack makes all the attempts at once, so that a call that hangs for one GPU holds up no other.
func (n *Node) putBack(ctx context.Context, attempts []attempt) []attempt {
	calls := make([]*timed.Call[reconcile.Outcome], len(attempts))
	for i, a := range attempts {
		calls[i] = timed.Start(func() (reconcile.Outcome, error) { return n.reconciler.PutBack(a.device, a.Occasion) })
	}
	for i := range attempts {
		a := &attempts[i]
		a.Outcome, a.err = calls[i].Wait(ctx)
		if a.err != nil && a.Found == "" {
			a.Outcome, a.err = n.reconciler.Expect(a.device, a.Occasion), n.blame(a.device, a.err)
		}
	}
	n.Store.Sweep(n.daemons.HasRecords)
	return attempts
}

// withDeadClaim returns the GPUs on which a step that has ended still has a claim, if isWanted accepts that
// claim. It also returns an error for each record that cannot be read.
func (n *Node) withDeadClaim(isWanted func(claims.Claim) bool) (devices []int, unreadable []error) {
	recorded, err := n.Store.Recorded()
	if err != nil {
		return nil, []error{err}
	}
	for _, device := range recorded {
		record, err := n.Store.Load(device)
		if err != nil {
			unreadable = append(unreadable, err)
		}
		isDeadAndWanted := func(c claims.Claim) bool { return isWanted(c) && !n.Store.IsLive(c.Dir) }
		if slices.ContainsFunc(record.Claims, isDeadAndWanted) {
			devices = append(devices, device)
		}
	}
	return devices, unreadable
}

func anyClaim(claims.Claim) bool { return true }
