package cmode

import (
	"fmt"
	"slices"

	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
)

// A record is filed under a device number, but is about one card. A reload of the driver or a
// repair of the node can put another card at that number.

// isVoid is the rule for a record, given the card that the driver has at its device. A void
// record says nothing about that card. With an error, the GPU must not be changed.
func (r *record) isVoid(card nvidia.GPU, live []claim) (bool, error) {
	switch {
	case card.UUID == r.UUID && !card.MIG:
		return false, nil
	case len(live) > 0:
		return false, fmt.Errorf("%s holds %s, but the driver now has %s there: end that job", live[0], r.UUID, label(card))
	}
	return true, nil
}

func label(gpu nvidia.GPU) string {
	if gpu.MIG {
		return gpu.UUID + " with MIG"
	}
	return gpu.UUID
}

// dropIfVoid is isVoid for a caller that has the GPU's lock, and that replaces a void record.
func (n *Node) dropIfVoid(r *record, card nvidia.GPU) (bool, error) {
	live, _ := n.steps.split(r)
	void, err := r.isVoid(card, live)
	if void {
		n.log(fmt.Sprintf("%s: dropping the record of %s, since the driver now has %s there", nvidia.Path(card.Device), r.UUID, label(card)))
	}
	return void, err
}

// likelyIndex guesses, without the driver, a GPU's index in a process that has this fence.
func likelyIndex(own inventory.Access, device int, r *record) int {
	if r.Index != nil && !own.IsRestricted() {
		return *r.Index
	}
	return slices.Index(own.Usable, device)
}

func (n *Node) guessIndex(device int, r *record) int {
	return max(likelyIndex(n.cards().Own, device, r), 0)
}
