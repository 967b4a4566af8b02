package reconcile

import (
	"cmp"

	"gpu_cmode/internal/nvidia"
)

// facts is all that a GPU's target rests on. Shared is the least strict mode, and prohibited the most.
type facts struct {
	now         nvidia.Mode // the GPU's mode
	held        nvidia.Mode // the mode of its innermost live claim, if it has one
	restore     nvidia.Mode // the mode that its record has for the time after the claims, if it has a record
	nodeDefault nvidia.Mode // if the GPU is to get the node's default in the place of restore
	mayTighten  bool        // no running job would suffer if the GPU became stricter
}

// Target is what should become of a GPU.
type Target struct {
	Mode    nvidia.Mode // for now
	Restore nvidia.Mode // for the time after its claims
	// Later is a stricter mode that we may not set yet, since a running job may be using the GPU. It is usually empty.
	Later nvidia.Mode
}

// targetOf is the one rule for what a GPU goes back to. A live claim decides its mode. Without one, the GPU gets the
// node's default or else its old mode, but it becomes stricter only if no running job would suffer.
func targetOf(f facts) Target {
	before := cmp.Or(f.restore, f.now)
	goal := cmp.Or(f.nodeDefault, before)
	if f.mayTighten {
		return Target{Mode: cmp.Or(f.held, goal), Restore: goal}
	}
	t := Target{Restore: lessStrict(before, goal)}
	idle := t.Restore
	if f.held == "" {
		idle = lessStrict(f.now, t.Restore) // after a failed restore, a job may have started in this mode
	}
	t.Mode = cmp.Or(f.held, idle)
	if idle != goal {
		t.Later = goal
	}
	return t
}

func lessStrict(a, b nvidia.Mode) nvidia.Mode {
	if a.StricterThan(b) {
		return b
	}
	return a
}
