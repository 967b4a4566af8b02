package claims

import (
	"fmt"
	"strconv"
)

// Slurm's ids for the steps that have no number.
const (
	InteractiveStep uint32 = 0xfffffffa
	BatchStep       uint32 = 0xfffffffb
	ExternStep      uint32 = 0xfffffffc
)

// Step is one run of a Slurm step on this node.
type Step struct {
	Job  uint32 `json:"job"`
	ID   uint32 `json:"step"`
	User string `json:"user"`
}

// Name is the step's name in Slurm's own output: its number, batch, interactive or extern.
func (s Step) Name() string {
	switch s.ID {
	case InteractiveStep:
		return "interactive"
	case BatchStep:
		return "batch"
	case ExternStep:
		return "extern"
	}
	return strconv.FormatUint(uint64(s.ID), 10)
}

func (s Step) String() string {
	return fmt.Sprintf("job %d step %s (%s)", s.Job, s.Name(), s.User)
}

// IsExtern reports whether it is the step that holds the job-wide mode.
func (s Step) IsExtern() bool { return s.ID == ExternStep }

// IsNumbered reports whether an srun has started it.
func (s Step) IsNumbered() bool { return s.Depth() == 2 }

// Depth orders the steps of a job from the outside in.
func (s Step) Depth() int {
	switch s.ID {
	case ExternStep:
		return 0
	case BatchStep, InteractiveStep:
		return 1
	}
	return 2
}

// dirPrefix starts the name of each directory that the step has had.
func (s Step) dirPrefix() string { return fmt.Sprintf("%d.%s.", s.Job, s.Name()) }
