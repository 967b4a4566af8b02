// Package hook is the worker's side of the plugin: it answers one call from a Slurm hook.
package hook

import (
	"fmt"
	"io"
	"os/user"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/slurmconf"
)

// grace is how long after its own deadline the worker has to report it.
const grace = 3 * time.Second

type worker struct {
	request
	*reply
	settings    cmode.Settings
	badSettings error
	gpus        *cmode.Node
	rest        func() // what is left to do once the hook has gone
}

// Serve answers the hook whose command line is words, on the host under root.
func Serve(words []string, out io.Writer, root string, driver cmode.Driver) {
	w := &worker{reply: &reply{out: out}}
	var err error
	if w.request, err = parse(words); err != nil {
		w.line("error", "cannot understand the hook: "+err.Error())
		w.line("fail", "")
		return
	}
	w.settings, w.badSettings = cmode.ParseSettings(w.args)
	w.gpus = cmode.NewNode(root, w.settings, driver, func(text string) { w.line("log", text) })
	w.line("deadline", strconv.FormatInt((w.settings.Timeout+grace).Milliseconds(), 10))

	switch {
	case !w.run():
		w.line("fail", "")
	case w.rest == nil:
		w.line("ok", "")
	default:
		_, _ = unix.Setsid() // slurmd kills an epilog's process group
		w.line("detach", "")
		w.rest()
	}
}

func (w *worker) run() (ok bool) {
	switch w.verb {
	case "check":
		return w.report(w.checkOption())
	case "prolog":
		w.report(w.prolog())
	case "begin":
		return w.report(w.begin())
	case "claim":
		return w.report(w.claim())
	case "claim-job":
		w.claimJob()
	case "release":
		w.report(w.gpus.Release(w.step)...)
	case "epilog":
		failures, drain, rest := w.gpus.Mend(w.step.Job)
		w.report(failures...)
		w.rest = rest
		return !drain
	default:
		return w.report(fmt.Errorf("cannot understand the hook: unknown verb %.20q", w.verb))
	}
	return true
}

// report gives each error a line, and returns whether there was none.
func (w *worker) report(errs ...error) (ok bool) {
	ok = true
	for _, err := range errs {
		if err != nil {
			w.tell("error", err.Error())
			ok = false
		}
	}
	return ok
}

func (w *worker) tell(kind, text string) {
	if w.node != "" {
		text = w.node + ": " + text
	}
	w.line(kind, text)
}

// begin runs once in a step with a request. It judges nothing, since a failure here would
// drain the node; it leaves that to claim.
func (w *worker) begin() error {
	if w.step.Name() != "extern" {
		w.unify()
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
	mode, err := w.permit(w.asked())
	if err != nil {
		return err
	}
	w.step.User = userName(w.uid)
	outcome, err := w.gpus.Claim(w.step, grant, mode)
	if outcome.Warning != "" {
		w.tell("warn", outcome.Warning)
	}
	if outcome.InForce {
		w.line("set", resultVar+"="+string(mode))
	}
	return err
}

// prolog notes a job-wide request for the extern step, in whose name the hook calls.
func (w *worker) prolog() error {
	grant, hasGPU := w.step.Grant(w.env)
	if !hasGPU {
		return nil
	}
	mode, err := w.permit(w.asked())
	if err != nil {
		return w.noJobWideMode(err)
	}
	conf, err := slurmconf.Load(w.env["SLURM_CONF"])
	if err != nil {
		return w.noJobWideMode(err)
	}
	if conf.MayShareGPUs(w.node) {
		w.line("log", fmt.Sprintf("job %d: no job-wide mode, since this node may have shard or mps", w.step.Job))
		return nil
	}
	return w.noJobWideMode(w.gpus.Note(w.step.Job, grant, mode))
}

func (w *worker) claimJob() {
	w.step.User = userName(w.uid)
	outcome, err := w.gpus.ClaimNoted(w.step)
	if outcome.Warning != "" {
		w.line("log", fmt.Sprintf("%s: %s", w.step, outcome.Warning))
	}
	w.report(w.noJobWideMode(err))
}

func (w *worker) noJobWideMode(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("job %d gets no job-wide mode: %w", w.step.Job, err)
}

// userName is for the log, which is not worth waiting for a slow directory service.
func userName(uid string) string {
	found := make(chan string, 1)
	go func() {
		defer close(found)
		if u, err := user.LookupId(uid); err == nil {
			found <- u.Username
		}
	}()
	select {
	case name, ok := <-found:
		if ok {
			return name
		}
	case <-time.After(time.Second):
	}
	return "uid " + uid
}
