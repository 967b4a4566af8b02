package claims

import (
	"slices"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// Record is what the node remembers of one GPU, from its first claim until it is restored.
// The zero value stands for a GPU that has no record.
type Record struct {
	Version int    `json:"version"`
	UUID    string `json:"uuid"`
	// Restore is the mode for the time after the last claim.
	Restore nvidia.Mode `json:"restore"`
	// Index is the driver's index outside any device cgroup, if known. With it, a restore need wake no other GPU.
	Index *int `json:"index,omitempty"`
	// Confirmed is the mode that the driver last reported. It is empty from before a change until after it.
	Confirmed nvidia.Mode `json:"confirmed,omitempty"`
	// Failure says that the driver has refused the last change, or has not finished it. It stays,
	// and the record with it, until the driver accepts a change.
	Failure string `json:"failure,omitempty"`
	// Claims keeps a dead claim until the GPU has the mode that follows it.
	Claims []Claim `json:"claims"`
}

// Claim is a step's hold on the mode of one GPU. It is live while the step runs, and dead afterwards.
type Claim struct {
	Step
	// Dir names the directory that the step's slurmstepd keeps locked. A requeued job gets a
	// new one, so its old claims stay dead.
	Dir  string      `json:"folder"`
	Mode nvidia.Mode `json:"mode"`
	// Inherited says that the claim gives way to every claim that is not.
	Inherited bool `json:"weak,omitempty"`
	// MPS says that the step has asked for a daemon.
	MPS bool `json:"mps,omitempty"`
}

// Request returns what the step has asked for.
func (c Claim) Request() config.Request { return config.Request{Mode: c.Mode, MPS: c.MPS} }

func (c Claim) rank() int {
	if c.Inherited {
		return 0
	}
	return 1 + c.Depth()
}

// InnermostFirst sorts a copy of the claims: an srun's, then a script's, then the job-wide claim, and
// inherited claims last. Among equals, the earlier claim comes first.
func InnermostFirst(all []Claim) []Claim {
	return slices.SortedStableFunc(slices.Values(all), func(a, b Claim) int { return b.rank() - a.rank() })
}

// ModeOf returns the mode of the innermost claim, or "" if there is no claim.
func ModeOf(all []Claim) nvidia.Mode {
	if len(all) == 0 {
		return ""
	}
	return InnermostFirst(all)[0].Mode
}

// Valid implements rundir.Content.
func (r *Record) Valid() bool {
	for _, c := range r.Claims {
		if !c.Mode.Valid() || !rundir.IsStepName(c.Dir) {
			return false
		}
	}
	return r.UUID != "" && r.Restore.Valid() && (r.Confirmed == "" || r.Confirmed.Valid())
}
