// Package worker is the Go side of the plugin. A hook, which is C that Slurm calls, starts a worker process with a
// verb such as "step" or "epilog". The worker answers with lines on a socket.
package worker

import (
	"context"
	"fmt"
	"io"
	"os/user"
	"strconv"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/crash"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/internal/timed"
)

// worker is what every verb needs. Nothing changes it after it is made.
type worker struct {
	request
	root        string
	settings    config.Settings
	badSettings error
	driver      nvidia.Driver
}

// Serve answers the hook whose command line is words, on the host under root.
func Serve(words []string, out io.Writer, root string, driver func(config.Settings) nvidia.Driver) {
	r, err := parse(words)
	hook := &reply{out: out, host: r.node}
	if err != nil {
		hook.verdict(hook.report(fmt.Errorf("cannot understand the hook: %w", err)))
		return
	}
	w := worker{request: r, root: root}
	crash.ReportTo(hook.log)
	defer crash.Guard()
	w.settings, w.badSettings = config.Parse(w.args)
	w.settings = w.settings.OnNode(w.node) // a submit host has no node
	w.driver = driver(w.settings)

	switch w.verb {
	case "step":
		w.serveStep(socketOf(out))
	case helperVerb:
		w.holdDaemon(socketOf(out))
	case "check":
		hook.deadline(checkDeadline)
		hook.verdict(hook.report(w.checkSubmission(hook)))
	default:
		w.answerHook(hook)
	}
}

// host is the node that the worker runs on.
type host struct {
	gpus  *cmode.Node
	slurm slurmconf.Node
}

func (w worker) openHost(log func(text string)) host {
	conf, err := slurmconf.Load(w.env["SLURM_CONF"])
	h := host{slurm: slurmconf.Node{StepLimit: usualStepLimit, MessageTimeout: usualMessageTimeout, Err: err}}
	if err == nil {
		h.slurm = conf.Node(w.node)
	}
	h.slurm.Version = w.slurm
	h.gpus = cmode.NewNode(w.root, w.settings, h.slurm, w.driver, log)
	return h
}

// answerHook does the work of a worker that does one thing on a node and exits.
func (w worker) answerHook(hook *reply) {
	log := &journal{root: w.root}
	h := w.openHost(func(text string) {
		log.add(text)
		log.toHook(hook)
	})
	deadlines := h.gpus.Deadlines()
	switch w.verb {
	case "prolog":
		hook.deadline(deadlines.Epilog)
		hook.report(w.prolog(h, hook))
		hook.verdict(true)
	case "release":
		hook.deadline(deadlines.Release)
		hook.report(h.gpus.Release(w.step)...)
		hook.verdict(true)
	case "epilog":
		hook.deadline(deadlines.Epilog)
		w.epilog(h, hook)
	default:
		hook.verdict(hook.report(fmt.Errorf("cannot understand the hook: unknown verb %.20q", w.verb)))
	}
}

// prolog writes down the job's mode and GPUs, which the job's steps cannot see themselves.
func (w worker) prolog(h host, hook *reply) error {
	noted := w.toNote(h.slurm)
	if noted.Kind == "" {
		return nil
	}
	if noted.Kind == claims.JobNote && h.slurm.MayShareGPUs() {
		hook.log(fmt.Sprintf("job %d: no job-wide mode, since this node may have shard or mps", w.step.Job))
	}
	return w.noJobWideMode(h.gpus.Store.WriteNote(w.step.Job, noted))
}

// epilog is the only hook whose verdict can drain the node.
func (w worker) epilog(h host, hook *reply) {
	failures, drain := h.gpus.EndJob(w.step.Job)
	hook.report(failures...)
	hook.verdict(!drain)
}

func (w worker) noJobWideMode(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("job %d gets no job-wide mode: %w", w.step.Job, err)
}

// namedStep returns the step with its user's name. That is for the log, which is not worth
// waiting for a slow directory service.
func (w worker) namedStep() claims.Step {
	step, uid := w.step, strconv.FormatUint(uint64(w.user.UID), 10)
	step.User = "uid " + uid
	lookUp := func() (*user.User, error) { return user.LookupId(uid) }
	found, err := timed.Run(nameTimeout, context.DeadlineExceeded, lookUp)
	if err == nil {
		step.User = found.Username
	}
	return step
}
