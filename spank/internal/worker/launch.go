package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/timed"
)

// plan is what a step's worker knows before it hears from the tasks.
type plan struct {
	grant     cmode.Grant
	hasGPU    bool
	want      cmode.Request
	refusal   error
	noDefault error // why the partition's default is not known
}

func (s *stepWorker) makePlan() {
	s.grant, s.hasGPU = s.step.Grant(s.env)
	if s.asked() != "" || s.option != nil {
		s.want, s.refusal = s.permit(s.asked())
	}
	// The driver is slow to start, so it does that while Slurm is still placing the tasks.
	if s.hasGPU && s.want.Mode != "" {
		timed.Start(s.driver.Count)
	}
	_ = s.openNode(s.log) // gpu-cmode check reports a slurm.conf that cannot be read
	s.step.User = s.userName()
	if s.want.Mode != "" || s.refusal != nil {
		return
	}
	var jobs cmode.Grant
	if jobs, s.want, s.refusal = s.gpus.Noted(s.step); s.isExtern() {
		s.grant, s.hasGPU = jobs, true
		if s.want.Weak && s.mayShareGPUs() {
			s.want = cmode.Request{}
		}
	} else if s.hasGPU && s.want.Mode == "" && s.refusal == nil {
		s.want, s.noDefault = s.missedDefault(s.channel)
	}
}

// launch decides which of the waiting tasks may run, and tells them.
func (s *stepWorker) launch(waiting []socket) {
	start, release, _ := s.gpus.Deadlines()
	if s.isExtern() {
		start = release
	}
	tasks := make([]*cmode.Task, len(waiting))
	for i, to := range waiting {
		s.replyTo(to).deadline(start)
		tasks[i] = &cmode.Task{Access: to.access, Serve: s.serveThrough(to, waiting)}
		if s.hasGPU {
			tasks[i].Err = s.refusal
		}
	}
	seesOthers := false
	if s.hasGPU && s.refusal == nil {
		launch := cmode.Launch{Step: s.step, Grant: s.grant, Request: s.want, Tasks: tasks, Keep: s.keep}
		if mps.IsOurs(s.env[mps.PipesVar]) {
			launch.Pipes = s.env[mps.PipesVar]
		}
		seesOthers = s.gpus.Start(launch)
	}
	s.busy.Store(slices.ContainsFunc(tasks, func(t *cmode.Task) bool { return errors.Is(t.Err, context.DeadlineExceeded) }))
	s.noteResult(tasks)

	warned := map[string]bool{}
	for i, t := range tasks {
		if !s.hasGPU {
			t.Warning = s.whyNoList()
		}
		if s.noDefault != nil {
			t.Warning = s.noDefault.Error()
		}
		if warned[t.Warning] {
			t.Warning = ""
		}
		warned[t.Warning] = true
		s.answer(s.replyTo(waiting[i]), t)
		waiting[i].close()
	}
	if driver, ok := s.driver.(interface{ Stop() }); ok && seesOthers && !s.isExtern() {
		driver.Stop()
	}
}

// keep leaves the step's lock unread in slurmstepd's socket. There it lasts until the
// release or slurmstepd's death, whatever becomes of us.
func (s *stepWorker) keep(lock *os.File) error {
	_, release, _ := s.gpus.Deadlines()
	s.locked.Store(true)
	return s.channel.send(deadlineLine(release), int(lock.Fd()))
}

// access asks the task at the other end which files it may use.
func (to socket) access(paths []string) (answers []error, err error) {
	if len(paths) == 0 {
		return nil, nil
	}
	_ = to.send("probe " + strings.Join(paths, " ")) // if this fails, so does the answer
	line, _ := to.receive()
	for _, word := range strings.Fields(line) {
		if errno, _ := strconv.Atoi(word); word == "0" {
			answers = append(answers, nil)
		} else {
			answers = append(answers, syscall.Errno(errno))
		}
	}
	if len(answers) != len(paths) {
		return nil, errors.New("the task has ended")
	}
	return answers, nil
}

func (s *stepWorker) answer(to *reply, t *cmode.Task) {
	s.toHook(to)
	if s.isExtern() {
		t.Err = s.noJobWideMode(t.Err)
	} else {
		s.unify(to)
	}
	s.tellOutcome(to, t)
	switch {
	case t.Client != nil:
		to.line("set", mps.PipesVar+"="+t.Client.Pipes)
		if t.Client.Visible != "" {
			_, _ = fmt.Fprintln(to.out, strings.Join(append([]string{"gpus", t.Client.Visible}, t.Client.Renames...), " "))
		}
	case mps.IsOurs(s.env[mps.PipesVar]):
		to.line("unset", mps.PipesVar) // another job's, or another node's
	}
	to.verdict(to.report(t.Err))
}

func (w *worker) tellOutcome(to *reply, t *cmode.Task) {
	switch {
	case t.Warning != "" && w.isExtern():
		to.line("log", fmt.Sprintf("%s: %s", w.step, t.Warning))
	case t.Warning != "":
		to.tell("warn", t.Warning)
	}
	if t.InForce && !w.isExtern() {
		to.line("set", resultVar+"="+t.Got.String())
	}
}

// whyNoList returns a warning if the step may have a GPU, though Slurm does not say which.
func (s *stepWorker) whyNoList() string {
	var cause string
	switch {
	case s.want.Mode == "" || s.want.Weak:
		return ""
	case s.env[threadsVar] != "" && s.slurm.Count("mps") > 0:
		cause = "gres/mps"
	case s.slurm.NoConsume():
		cause = "no_consume"
	default:
		return ""
	}
	return fmt.Sprintf("mode %s is not set: with %s, Slurm does not say which GPUs are the step's", s.want, cause)
}

func (s *stepWorker) noteResult(tasks []*cmode.Task) {
	var results, paths []string
	for _, t := range tasks {
		switch {
		case t.Err != nil:
			results = append(results, "failed")
		case t.InForce:
			results, paths = append(results, t.Got.String()), append(paths, t.Paths...)
		default:
			results = append(results, "none")
		}
	}
	slices.Sort(results)
	slices.Sort(paths)
	s.noteUse(cmp.Or(strings.Join(slices.Compact(results), ","), "cancelled"), slices.Compact(paths))
}

// noteUse logs the one line that says who asked for what.
func (s *stepWorker) noteUse(result string, paths []string) {
	if s.want.Mode == "" && s.refusal == nil {
		return
	}
	source := "request"
	if s.want.Weak {
		source = "partition_default"
	}
	s.logUse.Do(func() {
		s.log(fmt.Sprintf("%s: %s=%s result=%s gpus=%s", s.step, source,
			cmp.Or(s.want.String(), "invalid"), result, cmp.Or(strings.Join(paths, ","), "none")))
	})
}
