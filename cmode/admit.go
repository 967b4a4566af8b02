package cmode

import (
	"fmt"
	"slices"

	"gpu_cmode/internal/mps"
)

// gpuState is what holds on one GPU when a claim comes.
type gpuState struct {
	live   []claim
	daemon *mps.Held // of the claim's job, if one has this GPU
}

// admit is the rule behind promise 2. It judges a claim on all of a task's GPUs together, and with
// an error returns the position of the GPU that it is about. With overlaps, other tasks of the
// step have some of those GPUs, but not the same set.
//
// An admitted claim for mps has either one daemon on all its GPUs, which it joins, or none on any.
func admit(ours claim, gpus []gpuState, overlaps bool) (gpu int, err error) {
	oneServesAll := gpus[0].daemon != nil && !slices.ContainsFunc(gpus, func(s gpuState) bool { return s.daemon != gpus[0].daemon })
	if ours.MPS && overlaps && !oneServesAll {
		return 0, mps.ErrOverlap
	}
	for i, gpu := range gpus {
		// The extern step has no task that would use the GPU, so a daemon there is no reason to refuse it.
		if gpu.daemon != nil && ours.ID != externStep {
			if err := gpu.daemon.Refusal(ours.MPS, oneServesAll); err != nil {
				return i, err
			}
		}
		for _, other := range gpu.live {
			if err := ours.conflict(other, gpu.daemon != nil); err != nil {
				return i, err
			}
		}
	}
	return 0, nil
}

// conflict returns why c cannot stand beside a live claim on the same GPU, or nil.
func (c claim) conflict(other claim, hasDaemon bool) error {
	// A step overrides the steps around it, except a script whose daemon has yet to start.
	overrides := other.Job == c.Job && other.depth() < c.depth() && (hasDaemon || !other.MPS)
	// The job-wide mode has no task, so it can wait until the steps inside it have ended.
	waits := other.Job == c.Job && c.ID == externStep && other.ID != externStep
	switch {
	case c.Folder == other.Folder, other.Weak:
	case other.MPS && other.Job != c.Job:
		return fmt.Errorf("the MPS daemon of %s serves it: wait for that job", other)
	case !overrides && !waits && other.request() != c.request():
		return fmt.Errorf("%s holds it in mode %s: wait for that step, or ask for the same mode", other, other.request())
	}
	return nil
}
