package cmode

import (
	"fmt"
	"slices"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/mps"
)

// holders is who already holds one GPU when a new claim comes.
type holders struct {
	live   []claims.Claim
	daemon *mps.Held // of the claim's job, if one has this GPU
}

// keepAwakeFor reports whether another step of a claim's job holds the GPU in the same mode. The first
// of such steps keeps the GPU open. The extern step does not count, since it keeps no worker.
func (h holders) keepAwakeFor(c claims.Claim) bool {
	return slices.ContainsFunc(h.live, func(other claims.Claim) bool {
		return other.Job == c.Job && other.Dir != c.Dir && other.Mode == c.Mode && !other.IsExtern()
	})
}

// admit returns an error if a new claim would take a running step's mode away. It judges the claim on all of a task's
// GPUs together, and with an error returns the position of the GPU that the error is about. With overlaps, other
// tasks of the step have some of those GPUs, but not the same set.
//
// An admitted claim for mps has either one daemon on all its GPUs, which it joins, or none on any.
func admit(ours claims.Claim, gpus []holders, overlaps bool) (gpu int, err error) {
	hasOtherDaemon := func(gpu holders) bool { return gpu.daemon != gpus[0].daemon }
	oneServesAll := gpus[0].daemon != nil && !slices.ContainsFunc(gpus, hasOtherDaemon)
	if ours.MPS && overlaps && !oneServesAll {
		return 0, mps.ErrOverlap
	}
	for i, gpu := range gpus {
		// The extern step has no task that would use the GPU, so a daemon there is no reason to refuse it.
		if gpu.daemon != nil && !ours.IsExtern() {
			if err := gpu.daemon.Refusal(ours.MPS, oneServesAll); err != nil {
				return i, err
			}
		}
		for _, other := range gpu.live {
			if err := conflict(ours, other, gpu.daemon != nil); err != nil {
				return i, err
			}
		}
	}
	return 0, nil
}

// conflict returns why c cannot stand beside a live claim on the same GPU, or nil.
func conflict(c, other claims.Claim, hasDaemon bool) error {
	// An srun overrides its job's script and the job-wide mode, except a script whose MPS daemon has yet to start.
	overrides := other.Job == c.Job && other.Depth() < c.Depth() && (hasDaemon || !other.MPS)
	// The job-wide mode has no task, so it can wait until the steps inside it have ended.
	waits := other.Job == c.Job && c.IsExtern() && !other.IsExtern()
	switch {
	case c.Dir == other.Dir, other.Inherited:
	case other.MPS && other.Job != c.Job:
		return fmt.Errorf("the MPS daemon of %s serves it: wait for that job", other)
	case !overrides && !waits && other.Request() != c.Request():
		const advice = "wait for that step, or ask for the same mode"
		return fmt.Errorf("%s holds it in mode %s: %s", other, other.Request(), advice)
	}
	return nil
}
