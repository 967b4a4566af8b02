package worker

import (
	"cmp"
	"errors"
	"fmt"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/slurmconf"
)

// plan is what a step's worker knows before it hears from the tasks.
type plan struct {
	grant   cmode.Grant
	hasGPU  bool
	want    config.Request
	refusal error
	warning string // for a step that runs without the mode
}

// ownPlan is the plan of a step that has only its own request, if any.
func (w worker) ownPlan() (p plan) {
	p.grant, p.hasGPU = w.step.Grant(w.env)
	if w.asked() != "" || w.option != nil {
		p.want, p.refusal = w.permit(w.asked())
	}
	return p
}

// completePlan gives a step that asks for nothing what the prolog has noted for its job.
func (w worker) completePlan(p plan, h host, channel socket) plan {
	if p.want.Mode != "" || p.refusal != nil {
		if !p.hasGPU {
			p.warning = whyNoList(p.want, w.env, h.slurm)
		}
		if errors.As(h.confErr, new(slurmconf.LimitError)) {
			p.refusal = cmp.Or(p.refusal, h.confErr)
		}
		return p
	}
	jobs, noted, err := h.gpus.Notes.For(w.step)
	if isExtern(w.step) {
		return jobWidePlan(jobs, noted, err, h.slurm)
	}
	p.want, p.refusal = noted, err
	if p.hasGPU && noted.Mode == "" && err == nil {
		if p.want, err = w.missedDefault(channel); err != nil {
			p.warning = err.Error()
		}
	}
	return p
}

// jobWidePlan is the extern step's, which cannot tell a shard from a whole GPU.
func jobWidePlan(jobs cmode.Grant, noted config.Request, noteErr error, slurm slurmconf.Node) plan {
	if noted.Weak && slurm.MayShareGPUs() {
		noted = config.Request{}
	}
	return plan{grant: jobs, hasGPU: true, want: noted, refusal: noteErr}
}

// whyNoList returns a warning if a step may have a GPU, though Slurm does not say which.
func whyNoList(want config.Request, env map[string]string, slurm slurmconf.Node) string {
	var cause string
	switch {
	case want.Mode == "":
		return ""
	case env[threadsVar] != "" && slurm.Count("mps") > 0:
		cause = "gres/mps"
	case slurm.NoConsume():
		cause = "no_consume"
	default:
		return ""
	}
	return fmt.Sprintf("mode %s is not set: with %s, Slurm does not say which GPUs are the step's", want, cause)
}
