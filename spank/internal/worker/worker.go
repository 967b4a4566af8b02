// Package worker is the Go side of the plugin: it answers Slurm's hooks.
package worker

import (
	"context"
	"fmt"
	"io"
	"os/user"
	"strconv"
	"time"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/internal/timed"
)

type worker struct {
	request
	*reply
	root        string
	settings    cmode.Settings
	badSettings error
	driver      cmode.Driver
	slurm       slurmconf.Node
	gpus        *cmode.Node
	rest        func() // what is left to do once the hook has gone
}

// Serve answers the hook whose command line is words, on the host under root.
func Serve(words []string, out io.Writer, root string, driver func(cmode.Settings) cmode.Driver) {
	r, err := parse(words)
	w := &worker{request: r, reply: &reply{out: out, host: r.node}, root: root}
	if err != nil {
		w.verdict(w.report(fmt.Errorf("cannot understand the hook: %w", err)))
		return
	}
	w.settings, w.badSettings = cmode.ParseSettings(w.args)
	w.driver = driver(w.settings)

	switch w.verb {
	case "step":
		w.serveStep(socketOf(out))
	case "child":
		w.serveChild(socketOf(out))
	default:
		if ok := w.runOnce(); w.rest == nil || !ok {
			w.verdict(ok)
			return
		}
		w.leaveGroup()
		w.line("detach", "")
		w.rest()
	}
}

// openNode reads what Slurm's configuration says of this node. If it cannot, the rules
// assume the worst.
func (w *worker) openNode(log func(text string)) (confErr error) {
	w.slurm = slurmconf.Node{StepLimit: time.Minute}
	conf, err := slurmconf.Load(w.env["SLURM_CONF"])
	if err == nil {
		w.slurm = conf.Node(w.node)
	}
	w.gpus = cmode.NewNode(w.root, w.settings.OnNode(w.node, w.slurm), w.driver, log)
	return err
}

// runOnce does the work of a worker that does one thing and exits.
func (w *worker) runOnce() (ok bool) {
	if w.verb == "check" {
		w.deadline(33 * time.Second)
		return w.report(w.checkSubmission())
	}
	confErr := w.openNode(func(text string) { w.line("log", text) })
	start, release, mend := w.gpus.Deadlines()
	switch w.verb {
	case "prolog":
		w.deadline(mend)
		w.report(w.prolog(confErr))
	case "release":
		w.deadline(release)
		w.report(w.gpus.Release(w.step)...)
	case "epilog":
		w.deadline(mend)
		failures, drain, rest := w.gpus.Mend(w.step.Job)
		w.report(failures...)
		w.rest = rest
		return !drain
	default:
		return w.runHook1(start, release)
	}
	return true
}

// prolog notes for the job's steps what they cannot see themselves.
func (w *worker) prolog(confErr error) error {
	grant, hasGPU := w.step.Grant(w.env)
	if !hasGPU {
		return nil
	}
	if w.asked() == "" {
		if mode, ok := w.settings.Partitions[w.env["SLURM_JOB_PARTITION"]]; ok {
			return w.gpus.NoteDefault(w.step.Job, grant, mode)
		}
		return nil
	}
	request, err := w.permit(w.asked())
	switch {
	case err != nil:
	case confErr != nil:
		err = confErr
	case w.mayShareGPUs():
		w.line("log", fmt.Sprintf("job %d: no job-wide mode, since this node may have shard or mps", w.step.Job))
	default:
		err = w.gpus.Note(w.step.Job, grant, request.Mode)
	}
	return w.noJobWideMode(err)
}

// mayShareGPUs matters for a whole job: only its steps can tell a shard from a whole GPU.
func (w *worker) mayShareGPUs() bool {
	return w.slurm.Gres == "" || w.slurm.Count("shard")+w.slurm.Count("mps") > 0
}

func (w *worker) noJobWideMode(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("job %d gets no job-wide mode: %w", w.step.Job, err)
}

// userName is for the log, which is not worth waiting for a slow directory service.
func (w *worker) userName() string {
	uid := strconv.FormatUint(uint64(w.user.UID), 10)
	found, err := timed.Run(time.Second, context.DeadlineExceeded, func() (*user.User, error) { return user.LookupId(uid) })
	if err != nil {
		return "uid " + uid
	}
	return found.Username
}
