package worker

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/cmode"
)

// This file serves the steps that began under a plugin with hook=1, whose slurmstepd holds
// the lock itself and starts a worker for each act. Its "release" is today's.

func (w *worker) runHook1(start, release time.Duration) (ok bool) {
	switch w.verb {
	case "begin":
		w.deadline(start)
		return w.report(w.begin())
	case "claim":
		w.deadline(start)
		return w.report(w.claim())
	case "claim-job":
		w.deadline(release)
		w.claimJob()
		return true
	}
	return w.report(fmt.Errorf("cannot understand the hook: unknown verb %.20q", w.verb))
}

// leaveGroup matters since slurmd kills an epilog's process group. Later hooks give each
// worker a group of its own.
func (w *worker) leaveGroup() { _ = unix.Setpgid(0, 0) }

// begin judges nothing, since a failure here would drain the node.
func (w *worker) begin() error {
	if !w.isExtern() {
		w.unify(w.reply)
		if _, hasGPU := w.step.Grant(w.env); !hasGPU {
			w.line("skip", "")
			return nil
		}
	}
	folder, err := w.gpus.Begin(w.step)
	if err != nil {
		return err
	}
	w.line("hold", folder)
	// Tasks that may use the same of these files get the same answer from claim.
	devices, err := w.gpus.Devices()
	for _, path := range devices {
		w.line("watch", path)
	}
	return err
}

func (w *worker) claim() error {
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
	w.step.User = w.userName()
	outcome, err := w.gpus.Claim(w.step, grant, request.Mode)
	w.tellOutcome(w.reply, &cmode.Task{Outcome: outcome, Got: request})
	return err
}

func (w *worker) claimJob() {
	w.step.User = w.userName()
	outcome, err := w.gpus.ClaimNoted(w.step)
	w.tellOutcome(w.reply, &cmode.Task{Outcome: outcome})
	w.report(w.noJobWideMode(err))
}
