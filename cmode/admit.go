package cmode

import (
	"errors"
	"fmt"
	"slices"
)

// claims are those that one GPU has.
type claims struct{ live, dead []claim }

// admission is the verdict on a claim.
type admission struct {
	err error
	gpu int // with err, the position of the GPU that it is about

	guestOf string   // the folder of the outer step whose MPS daemon the step is to use
	stop    []string // the folders of ended steps, whose daemons must go first
}

// admit is the rule behind promise 2. It judges a claim on all of a task's GPUs together.
// With overlaps, other tasks of the step have some of those GPUs, but not the same set.
func admit(ours claim, gpus []claims, overlaps bool) admission {
	verdict := admission{guestOf: hostOf(ours, gpus)}
	ours.Guest = verdict.guestOf != ""
	for i, gpu := range gpus {
		for _, other := range gpu.live {
			if err := ours.conflict(other); err != nil {
				return admission{err: err, gpu: i}
			}
		}
		for _, other := range gpu.dead {
			verdict.stop = append(verdict.stop, other.Folder)
		}
	}
	if ours.MPS && !ours.Guest && overlaps {
		return admission{err: errors.New("the tasks' sets of GPUs overlap but differ, and a GPU can have only one daemon: " +
			"bind the tasks to the same GPUs, or to separate ones")}
	}
	return verdict
}

// hostOf returns the folder of the job's outer step that owns a daemon on every one of the GPUs.
func hostOf(ours claim, gpus []claims) (folder string) {
	for _, gpu := range gpus {
		i := slices.IndexFunc(gpu.live, func(other claim) bool {
			return ours.MPS && other.MPS && !other.Guest && other.Job == ours.Job && other.depth() < ours.depth()
		})
		if i < 0 || (folder != "" && folder != gpu.live[i].Folder) {
			return ""
		}
		folder = gpu.live[i].Folder
	}
	return folder
}

// conflict returns why c cannot stand beside a live claim on the same GPU, or nil.
func (c claim) conflict(other claim) error {
	nested := other.Job == c.Job && other.depth() != c.depth()
	switch {
	case c.Folder == other.Folder, c.Weak, other.Weak:
	case c.Guest && other.Job == c.Job:
	case c.MPS && other.MPS:
		return fmt.Errorf("the MPS daemon of %s serves it: ask for mps on sbatch, or start the processes in one step", other)
	case other.MPS && c.ID != externStep:
		return fmt.Errorf("the MPS daemon of %s serves it: ask for mps, or use other GPUs", other)
	case !nested && other.request() != c.request():
		return fmt.Errorf("%s holds it in mode %s: wait for that step, or ask for the same mode", other, other.request())
	}
	return nil
}
