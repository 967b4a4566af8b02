package reconcile

import (
	"fmt"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/nvidia"
)

// A record is filed under a device number, but is about one card. A reload of the driver or a
// repair of the node can put another card at that number.

// IsStale reports whether a record is about another card than the one at its
// device. After an error, the GPU must not be changed.
func IsStale(card nvidia.GPU, record claims.Record, live []claims.Claim) (bool, error) {
	switch {
	case record.UUID == "", record.UUID == card.UUID && !card.MIG:
		return false, nil
	case live != nil:
		const format = "%s holds %s, but the driver now has %s there: end that job"
		return false, fmt.Errorf(format, live[0], record.UUID, label(card))
	}
	return true, nil
}

// RecordOf returns what still holds of a locked GPU's record, now that the driver has named the card.
// The dead claims always stay, so that someone tries again if a new card refuses its default.
func (r *Reconciler) RecordOf(card nvidia.GPU, record claims.Record) (claims.Record, error) {
	live, dead := r.Store.Split(record)
	isStale, err := IsStale(card, record, live)
	switch {
	case isStale:
		const format = "%s: dropping the record of %s, since the driver now has %s there"
		r.Log(fmt.Sprintf(format, nvidia.Path(card.Device), record.UUID, label(card)))
		return claims.Record{Claims: dead}, nil
	case live == nil && r.DefaultOf(card.Device) == "" && hasLeftNothing(record, live, dead):
		record.Restore = "" // we never changed the mode, and someone else may have changed it since
	}
	return record, err
}

func label(gpu nvidia.GPU) string {
	if gpu.MIG {
		return gpu.UUID + " with MIG"
	}
	return gpu.UUID
}
