package cmode

import (
	"encoding/json"
	"errors"
)

// recordVersion changes only with a migration: sites upgrade while jobs run.
const recordVersion = 1

// record is what the node remembers of one GPU, from before its first change until it
// is restored.
type record struct {
	Version int    `json:"version"`
	UUID    string `json:"uuid"`
	Restore Mode   `json:"restore"`
	// Index is the GPU's index on a node without a fence, so that a restore need ask no other GPU.
	Index *int `json:"index,omitempty"`
	// Confirmed is the mode last read back. It is empty from before a change until after
	// it. It never stands in for the driver: a site's prolog may have set another since.
	Confirmed Mode `json:"confirmed,omitempty"`
	// Failure is why the last change failed. With no confirmed mode and no failure, the
	// last attempt hung or was killed.
	Failure string `json:"failure,omitempty"`
	// Claims keeps a dead claim until the GPU has been brought to the mode that follows it.
	Claims []claim `json:"claims"`
}

type claim struct {
	Step
	Mode Mode `json:"mode"`
	Weak bool `json:"weak,omitempty"`
	// MPS says that the step uses a daemon. Unless it is a Guest of an outer step, it owns that daemon.
	MPS   bool `json:"mps,omitempty"`
	Guest bool `json:"guest,omitempty"`
}

func (c claim) request() Request { return Request{c.Mode, c.MPS, c.Weak} }

// rank is higher for the claim that wins.
func (c claim) rank() int {
	if c.Weak {
		return 0
	}
	return 1 + c.depth()
}

// wanted is the rule: the innermost of the live claims decides, else the mode to restore.
func (r *record) wanted(live []claim) Mode {
	mode, rank := r.Restore, -1
	for _, c := range live {
		if c.rank() > rank {
			mode, rank = c.Mode, c.rank()
		}
	}
	return mode
}

var (
	errNewer   = errors.New("it was written by a newer gpu_cmode")
	errDamaged = errors.New("it is damaged")
)

// decode reads a versioned file into v.
func decode(data []byte, v any) error {
	var head struct {
		Version int `json:"version"`
	}
	switch err := json.Unmarshal(data, &head); {
	case err == nil && head.Version > recordVersion:
		return errNewer
	case err != nil, head.Version != recordVersion, json.Unmarshal(data, v) != nil:
		return errDamaged
	}
	return nil
}

func parseRecord(data []byte) (*record, error) {
	var r record
	if err := decode(data, &r); err != nil {
		return nil, err
	}
	ok := r.UUID != "" && r.Restore.valid() && (r.Confirmed == "" || r.Confirmed.valid())
	for _, c := range r.Claims {
		ok = ok && c.Mode.valid() && isStepFolder(c.Folder)
	}
	if !ok {
		return nil, errDamaged
	}
	return &r, nil
}
