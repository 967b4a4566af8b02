package cmode

import (
	"fmt"
	"strconv"
)

// Slurm's ids for the steps that have no number.
const (
	interactiveStep uint32 = 0xfffffffa
	batchStep       uint32 = 0xfffffffb
	externStep      uint32 = 0xfffffffc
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
	case interactiveStep:
		return "interactive"
	case batchStep:
		return "batch"
	case externStep:
		return "extern"
	}
	return strconv.FormatUint(uint64(s.ID), 10)
}

func (s Step) String() string {
	return fmt.Sprintf("job %d step %s (%s)", s.Job, s.Name(), s.User)
}

const numberedDepth = 2

// depth orders the steps of a job from the outside in.
func (s Step) depth() int {
	switch s.ID {
	case externStep:
		return 0
	case batchStep, interactiveStep:
		return 1
	}
	return numberedDepth
}
