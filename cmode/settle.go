package cmode

import "fmt"

// settle brings a locked GPU to the mode that its record calls for, and drops the dead
// claims. Claiming, releasing and mending all end here. The log credits a change to why.
func (n *Node) settle(device int, r *record, why string) error {
	path := n.state.recordPath(device)
	for {
		live, dead := n.state.split(r)
		want := r.wanted(live)
		if r.Confirmed == want {
			if len(live) == 0 {
				return n.state.remove(path)
			}
			r.Claims = live
			return n.state.write(path, r)
		}
		if len(dead) > 0 {
			why = "end of " + dead[len(dead)-1].String()
		}

		// Write first. If we die between the write and the change, the epilog finds a
		// claim on an unchanged GPU, which is harmless; the other order loses the change.
		r.Confirmed, r.Failure = "", ""
		if err := n.state.write(path, r); err != nil {
			return err
		}
		if err := n.change(device, r.UUID, want, why); err != nil {
			r.Failure = err.Error()
			_ = n.state.write(path, r) // the driver's error says more than this one would
			return err
		}
		// Go round again: a step may have died while the driver was starting, and its
		// epilog, finding the lock taken, has left the GPU to us.
		r.Confirmed = want
	}
}

// change puts a GPU into a mode and reads it back.
func (n *Node) change(device int, uuid string, want Mode, why string) error {
	old, err := n.driver.Mode(uuid)
	if err != nil || old == want {
		return err
	}
	if err := n.driver.SetMode(uuid, want); err != nil {
		return err
	}
	now, err := n.driver.Mode(uuid)
	if err == nil && now != want {
		return fmt.Errorf("the driver accepted the change, but the mode is %s", now)
	}
	n.log(fmt.Sprintf("%s: %s (%s): %s -> %s", why, uuid, devicePath(device), old, want))
	return err
}
