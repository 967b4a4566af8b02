package cmode

import (
	"slices"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// record is what the node remembers of one GPU, from before its first change until it
// is restored.
type record struct {
	Version int         `json:"version"`
	UUID    string      `json:"uuid"`
	Restore nvidia.Mode `json:"restore"`
	// Index is the GPU's index on a node without a fence, so that a restore need ask no other GPU.
	Index *int `json:"index,omitempty"`
	// Confirmed is the mode last read back. It is empty from before a change until after
	// it. It never stands in for the driver: a site's prolog may have set another since.
	Confirmed nvidia.Mode `json:"confirmed,omitempty"`
	// Failure is why the last change failed. With no confirmed mode and no failure, the
	// last attempt hung or was killed.
	Failure string `json:"failure,omitempty"`
	// Claims keeps a dead claim until the GPU has been brought to the mode that follows it.
	Claims []claim `json:"claims"`

	// noFile says that the record's file is not ours to touch: it cannot be read, or trusted.
	noFile bool
}

type claim struct {
	Step
	// Folder names the directory that the step's slurmstepd keeps locked. A requeued job gets a
	// new one, so its old claims stay dead.
	Folder string      `json:"folder"`
	Mode   nvidia.Mode `json:"mode"`
	Weak   bool        `json:"weak,omitempty"`
	// MPS says that the step has asked for a daemon.
	MPS bool `json:"mps,omitempty"`
}

func (c claim) request() config.Request {
	return config.Request{Mode: c.Mode, MPS: c.MPS}
}

// rank is higher for the claim that wins.
func (c claim) rank() int {
	if c.Weak {
		return 0
	}
	return 1 + c.depth()
}

// wanted is the rule: the innermost of the live claims decides, else the mode to restore.
func (r *record) wanted(live []claim) nvidia.Mode {
	mode, rank := r.Restore, -1
	for _, c := range live {
		if c.rank() > rank {
			mode, rank = c.Mode, c.rank()
		}
	}
	return mode
}

// Valid implements rundir.Content.
func (r *record) Valid() bool {
	for _, c := range r.Claims {
		if !c.Mode.Valid() || !rundir.IsStepName(c.Folder) {
			return false
		}
	}
	return r.UUID != "" && r.Restore.Valid() && (r.Confirmed == "" || r.Confirmed.Valid())
}

// mentions reports whether a step has a claim in the record, which may be nil.
func (r *record) mentions(folder string) bool {
	return r != nil && slices.ContainsFunc(r.Claims, func(c claim) bool { return c.Folder == folder })
}

// lastAttemptHung reports whether a change has begun, and neither worked nor failed.
func (r *record) lastAttemptHung() bool { return r.Confirmed == "" && r.Failure == "" }
