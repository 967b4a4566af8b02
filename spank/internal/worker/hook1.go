package worker

import (
	"fmt"

	"golang.org/x/sys/unix"

	"gpu_cmode/cmode"
)

// This file serves the steps that began under a plugin with hook=1, whose slurmstepd holds
// the lock itself and starts a worker for each act. Its "release" is today's.

func (w worker) answerHook1(h host, hook *reply) (ok bool) {
	start, release, _ := h.gpus.Deadlines()
	switch w.verb {
	case "begin":
		hook.deadline(start)
		return hook.report(w.begin(h, hook))
	case "claim":
		hook.deadline(start)
		return hook.report(w.claim(h, hook))
	case "claim-job":
		hook.deadline(release)
		step := w.namedStep()
		outcome, err := h.gpus.ClaimNoted(step)
		tellWarning(hook, step, outcome.Warning)
		hook.report(w.noJobWideMode(err))
		return true
	}
	return hook.report(fmt.Errorf("cannot understand the hook: unknown verb %.20q", w.verb))
}

// leaveGroup matters since slurmd kills an epilog's process group. Later hooks give each
// worker a group of its own.
func leaveGroup() { _ = unix.Setpgid(0, 0) }

// begin judges nothing, since a failure here would drain the node.
func (w worker) begin(h host, hook *reply) error {
	if !isExtern(w.step) {
		w.keepOneVariable(hook)
		if _, hasGPU := w.step.Grant(w.env); !hasGPU {
			hook.line("skip", "")
			return nil
		}
	}
	folder, err := h.gpus.Begin(w.step)
	if err != nil {
		return err
	}
	hook.line("hold", folder)
	// Tasks that may use the same of these files get the same answer from claim.
	devices, err := h.gpus.Devices()
	for _, path := range devices {
		hook.line("watch", path)
	}
	return err
}

func (w worker) claim(h host, hook *reply) error {
	grant, hasGPU := w.step.Grant(w.env)
	if !hasGPU {
		return nil
	}
	request, err := w.permit(w.asked())
	if err != nil {
		return err
	}
	if request.MPS {
		return fmt.Errorf("the step began under a plugin that has no %s: start it again", request)
	}
	step := w.namedStep()
	outcome, err := h.gpus.Claim(step, grant, request.Mode)
	tellWarning(hook, step, outcome.Warning)
	tellMode(hook, step, cmode.Result{Outcome: outcome, Got: request})
	return err
}
