package cmode

import (
	"fmt"

	"gpu_cmode/internal/nvidia"
)

// settle brings a locked GPU to the mode that its record calls for, and drops the dead claims.
// Every change of a mode goes through it. The log credits that to a dead claim, or else to why.
// The caller has seen the record's card at this device.
//
// It needs nothing but the driver. Where /run is full, the old record stays, and its dead
// claims make a later worker look at the GPU again.
func (n *Node) settle(device int, r *record, why string) error {
	var confirmed nvidia.Mode
	// It goes round again after a change: a step may have died while the driver was starting,
	// and another job's epilog, finding the lock taken, has left the GPU to us.
	for {
		live, dead := n.steps.split(r)
		want := r.wanted(live)
		if confirmed == want {
			r.Claims, r.Confirmed = live, confirmed
			err := n.records.store(device, r)
			if len(live) > 0 {
				return nil // the mode is right, and the release of a live claim writes the record again
			}
			return err
		}
		if len(dead) > 0 {
			why = "end of " + dead[len(dead)-1].String()
		}
		if err := n.attempt(device, r, func() error { return n.change(device, r, want, why) }); err != nil {
			return err
		}
		confirmed = want
	}
}

// attempt runs calls of the driver for a locked GPU. If they fail or hang, the record shows it.
func (n *Node) attempt(device int, r *record, calls func() error) error {
	if r.Confirmed != "" || r.Failure != "" {
		r.Confirmed, r.Failure = "", ""
		_ = n.records.store(device, r)
	}
	err := calls()
	if err != nil {
		r.Failure = err.Error()
		_ = n.records.store(device, r)
	}
	return err
}

// change puts a GPU into a mode, unless it is in it, and reads it back.
func (n *Node) change(device int, r *record, want nvidia.Mode, why string) error {
	old, err := n.driver.Mode(r.UUID)
	if err != nil || old == want {
		return err
	}
	n.lastRead.Store(device, old)
	if err := n.driver.SetMode(r.UUID, want); err != nil {
		return err
	}
	now, err := n.driver.Mode(r.UUID)
	if err == nil && now != want {
		return fmt.Errorf("the driver accepted the change, but the mode is %s", now)
	}
	n.log(fmt.Sprintf("%s: %s (%s): %s -> %s", why, r.UUID, nvidia.Path(device), old, want))
	return err
}
