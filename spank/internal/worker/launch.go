package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/mps"
)

// launch decides which of the waiting tasks may run, and tells them. It returns
// whether the worker should stay for the whole step.
func (s *stepWorker) launch(waiting []socket) (shouldStay bool) {
	tasks := waitingTasks{waiting, s.passLock, s.journal.add}
	results, shouldStay := s.gpus.StartTasks(s.step, s.plan.grant, s.plan.ask, tasks)
	hasTimedOut := func(r cmode.Result) bool { return errors.Is(cmp.Or(r.Err, r.Ignored), context.DeadlineExceeded) }
	s.busy.Store(slices.ContainsFunc(results, hasTimedOut))
	s.logUse(results)

	warned := map[string]bool{}
	for i, result := range results {
		task := s.replyTo(waiting[i])
		s.journal.toHook(task)
		for _, warning := range s.warnings(result) {
			if warning != "" && !warned[warning] && !s.step.IsExtern() {
				warned[warning] = true
				task.warn(warning)
			}
		}
		s.answer(task, result)
	}
	// A task starts when its socket closes. If the first started sooner, it would take the CPU from us.
	for _, task := range waiting {
		task.close()
	}
	return shouldStay
}

// passLock sends slurmstepd the lock that shows the step to be running. The message stays unread, so the lock
// lasts until the release or slurmstepd's death, even if this worker dies.
func (s *stepWorker) passLock(lock *os.File) error {
	s.locked.Store(true)
	return s.channel.send(deadlineLine(s.gpus.Deadlines().Release), int(lock.Fd()))
}

// warnings returns what a task's user should hear, once for all the tasks on this node.
func (s *stepWorker) warnings(result cmode.Result) []string {
	all := []string{s.plan.warning, result.Notice}
	if own := s.env[mps.PipesVar]; result.Client != nil && own != "" && !mps.IsOurs(own) {
		all = append(all, mps.PipesVar+" is replaced, since mode mps gives the job a daemon: "+
			"do not set it, and start no daemon yourself")
	}
	return all
}

func (s *stepWorker) answer(task *reply, result cmode.Result) {
	if s.step.IsExtern() {
		result.Err = s.noJobWideMode(result.Err)
	} else {
		s.keepOneVariable(task)
	}
	tellMode(task, s.step, result)
	client := cmp.Or(result.Client, &mps.Client{})
	if client.Pipes != "" {
		task.set(mps.PipesVar, client.Pipes)
	} else if mps.IsOurs(s.env[mps.PipesVar]) {
		task.unset(mps.PipesVar) // another job's, or another node's
	}
	if visible := cmp.Or(client.Visible, result.Visible); visible != "" {
		task.nameGPUs(visible, client.Renames)
	}
	task.verdict(task.report(result.Err))
}

func tellMode(to *reply, step claims.Step, result cmode.Result) {
	if result.InForce && !step.IsExtern() {
		to.set(resultVar, result.Got.String())
	}
}

// summary returns the middle of a step's line in the log.
func summary(results []cmode.Result) string {
	var got, paths []string
	for _, r := range results {
		switch {
		case r.Err != nil:
			got = append(got, "failed")
		case r.InForce:
			got, paths = append(got, r.Got.String()), append(paths, r.Paths...)
		default:
			got = append(got, "none")
		}
	}
	distinct := func(words []string) string {
		return strings.Join(slices.Compact(slices.Sorted(slices.Values(words))), ",")
	}
	return fmt.Sprintf("result=%s gpus=%s", cmp.Or(distinct(got), "cancelled"), cmp.Or(distinct(paths), "none"))
}

// logUse logs the one line that says who asked for what, and why a task was refused. A step with no
// request gets a line only if it is refused. Only the first call counts.
func (s *stepWorker) logUse(results []cmode.Result) {
	refused := slices.IndexFunc(results, func(r cmode.Result) bool { return r.Err != nil })
	line, request := s.step.String()+":", cmp.Or(s.plan.ask.String(), "invalid")
	switch {
	case s.plan.ask.Asks() && s.plan.ask.Source == decide.FromPartition:
		line += " partition_default=" + request
	case s.plan.ask.Asks():
		line += " request=" + request
	case refused < 0:
		return
	}
	line += " " + summary(results)
	if s.array != "" {
		line += " array=" + s.array
	}
	if refused >= 0 {
		line += fmt.Sprintf(" reason=%.500q", results[refused].Err)
	}
	s.useLogged.Do(func() { s.journal.add(line) })
}
