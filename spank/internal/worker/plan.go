package worker

import (
	"cmp"
	"errors"
	"time"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/slurmconf"
)

// plan is what a step's worker knows before it hears from the tasks.
type plan struct {
	grant   cmode.Grant
	ask     decide.Ask
	warning string // for a step that runs without its partition's default
}

// ownPlan is the plan of a step that has only its own request, if any.
func (w worker) ownPlan() (p plan) {
	p.grant = cmode.GrantOf(w.step, w.env)
	if w.asked() == "" && w.option == nil {
		return p
	}
	p.ask.Request, p.ask.Refusal = w.permit(w.asked())
	p.ask.Source = w.source()
	return p
}

// completePlan adds what the prolog has noted for the step's job.
func (w worker) completePlan(p plan, h host, slurm controller) plan {
	noted, noteErr := h.gpus.Store.ReadNote(w.step.Job)
	p.grant.OfJob = func(within time.Duration) (string, error) {
		// Version 0.2.0 could note the wrong GPUs, so a note is trusted only where the prolog can know them.
		if noted.GPUs != nil && h.slurm.PrologKnowsGPUs() {
			return *noted.GPUs, nil
		}
		return slurm.gpusOn(w.node, within)
	}
	if w.step.IsExtern() {
		return plan{grant: cmode.Grant{OfJob: p.grant.OfJob}, ask: w.jobWideAsk(noted, noteErr, h.slurm)}
	}
	switch {
	case p.ask.Asks():
		if errors.As(h.slurm.Err, new(slurmconf.LimitError)) {
			p.ask.Refusal = cmp.Or(p.ask.Refusal, h.slurm.Err)
		}
	case noted.Mode != "" || noteErr != nil:
		p.ask = w.notedAsk(noted, noteErr)
	default:
		mode, err := w.missedDefault(slurm)
		p.ask = decide.Ask{Request: config.Request{Mode: mode}, Source: decide.FromPartition}
		if err != nil {
			p.warning = err.Error()
		}
	}
	script, _ := config.ParseRequest(w.env[resultVar], nil) // it is absent outside a script
	p.ask.Outer = cmp.Or(script, noted.Request)
	if noted.Kind == claims.JobNote {
		p.ask.Outer = noted.Request
	}
	p.ask.WantsOneDaemon = script.MPS || p.ask.Source == decide.FromJob
	return p
}

// notedAsk is the request of a step that has none of its own.
func (w worker) notedAsk(noted claims.Noted, noteErr error) decide.Ask {
	if noted.Kind == claims.DefaultNote {
		return decide.Ask{Request: noted.Request, Source: decide.FromPartition}
	}
	ask := decide.Ask{Request: noted.Request, Source: decide.FromJob, Refusal: noteErr}
	if noted.Kind == claims.JobNote {
		_, ask.Refusal = w.permit(noted.String())
	}
	return ask
}

// jobWideAsk is the extern step's request. That step cannot tell a shard from a whole GPU,
// so it asks for nothing on a node that may have shards.
func (w worker) jobWideAsk(noted claims.Noted, noteErr error, slurm slurmconf.Node) decide.Ask {
	if slurm.MayShareGPUs() || noted.Mode == "" && noteErr == nil {
		return decide.Ask{}
	}
	ask := w.notedAsk(noted, noteErr)
	if ask.Source == decide.FromJob {
		// The job-wide mode must be met. It does not give way, as a step that only inherits the job's mode does.
		ask.Source = decide.FromOption
	}
	return ask
}

// toNote returns what the prolog writes down. Any request makes it note the job's GPUs, if it knows them. But only
// sbatch and salloc give the job a mode. Each step checks that mode against the site's settings.
func (w worker) toNote(slurm slurmconf.Node) claims.Noted {
	var gpus *string
	if list := w.env["SLURM_JOB_GPUS"]; slurm.PrologKnowsGPUs() {
		gpus = &list
	}
	mayHaveGPUs := gpus == nil || *gpus != ""
	request, badRequest := config.ParseRequest(w.asked(), nil)
	mode, hasDefault := w.settings.Partitions[w.env[partitionVar]]
	// A step can open GPUs that are not its own unless Slurm assigns each GPU to one job, and has a device cgroup.
	opensOthers := !slurm.Constrained || slurm.Count("gpu") == 0 || slurm.NoConsume()
	switch {
	case badRequest == nil && (mayHaveGPUs || opensOthers):
		return claims.Noted{Kind: claims.JobNote, Request: request, GPUs: gpus}
	case mayHaveGPUs && w.asked() == "" && hasDefault:
		return claims.Noted{Kind: claims.DefaultNote, Request: config.Request{Mode: mode}, GPUs: gpus}
	case gpus != nil && cmp.Or(w.asked(), w.env[srunsRequest]) != "" && opensOthers:
		return claims.Noted{Kind: claims.GPUsNote, GPUs: gpus}
	}
	return claims.Noted{}
}
