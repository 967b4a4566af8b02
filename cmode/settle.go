package cmode

import "fmt"

// settle brings a locked GPU to the mode that its record calls for, and drops the dead
// claims. Claiming, releasing and mending all end here. The log credits a change to why.
//
// It needs nothing but the driver. Where /run is full, the old record stays, and its dead
// claims make a later worker look at the GPU again.
func (n *Node) settle(device int, r *record, why string) error {
	for confirmed := Mode(""); ; {
		live, dead := n.state.split(r)
		want := r.wanted(live)
		if confirmed == want && len(live) == 0 {
			return n.state.remove(n.state.recordPath(device))
		}
		if confirmed == want {
			r.Claims, r.Confirmed = live, confirmed
			n.save(device, r)
			return nil
		}
		for _, c := range dead {
			why = "end of " + c.String()
			_ = n.stopDaemons(c.Folder) // whoever released the step has reported it
		}

		if r.Confirmed != "" || r.Failure != "" {
			r.Confirmed, r.Failure = "", ""
			n.save(device, r)
		}
		if err := n.change(device, r, want, why); err != nil {
			r.Failure = err.Error()
			n.save(device, r)
			return err
		}
		// Go round again: a step may have died while the driver was starting, and another
		// job's epilog, finding the lock taken, has left the GPU to us.
		confirmed = want
	}
}

func (n *Node) save(device int, r *record) { _ = n.state.write(n.state.recordPath(device), r) }

// change puts a GPU into a mode, unless it is in it, and reads it back.
func (n *Node) change(device int, r *record, want Mode, why string) error {
	if err := n.locate(device, r); err != nil {
		return err
	}
	old, err := n.driver.Mode(r.UUID)
	if err != nil || old == want {
		return err
	}
	if err := n.driver.SetMode(r.UUID, want); err != nil {
		return err
	}
	now, err := n.driver.Mode(r.UUID)
	if err == nil && now != want {
		return fmt.Errorf("the driver accepted the change, but the mode is %s", now)
	}
	n.log(fmt.Sprintf("%s: %s (%s): %s -> %s", why, r.UUID, devicePath(device), old, want))
	return err
}
