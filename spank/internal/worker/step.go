package worker

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/crash"
	"gpu_cmode/internal/timed"
)

// stepWorker gives a step's tasks their GPUs, and lives no longer than those tasks. It must never need a hook in order
// to end: from 25.05, Slurm waits for it before the exit hook, and drains the node if it stays.
type stepWorker struct {
	worker
	channel socket
	gpus    *cmode.Node
	plan    plan
	journal *journal

	progress  *taskProgress
	processes processWatch
	waiting   []socket // of the tasks that have asked to run

	locked    atomic.Bool // slurmstepd has the step's lock, so there may be claims
	busy      atomic.Bool // a call of the driver may be under way, and hold a GPU's lock
	useLogged sync.Once
}

func (w worker) newStepWorker(channel socket, log *journal) *stepWorker {
	var scriptErr error
	if w.script != "" {
		w.option, scriptErr = w.scriptsOption()
	}
	p := w.ownPlan()
	p.ask.Refusal = cmp.Or(scriptErr, p.ask.Refusal)
	// The driver is slow to start, so it does that while Slurm is still placing the tasks.
	if p.grant.Assigned != "" && p.ask.Mode != "" {
		timed.Start(w.driver.Count)
	}
	h := w.openHost(log.add)
	w.step = w.namedStep()
	if w.step.IsExtern() {
		w.tasks = 1 // slurmstepd itself asks
	}
	return &stepWorker{
		worker: w, channel: channel, gpus: h.gpus, plan: w.completePlan(p, h, w.controller(channel)), journal: log,
		progress: newTaskProgress(int(w.tasks)), processes: newProcessWatch(),
	}
}

func listen(channel socket) <-chan message {
	messages := make(chan message)
	crash.Go(func() {
		defer close(messages)
		for line, from := channel.receive(); line != ""; line, from = channel.receive() {
			messages <- parseMessage(line, from)
		}
	})
	return messages
}

// serveStep has three stages: it hears from every task, gives them their GPUs, and waits for the step's end.
func (w worker) serveStep(channel socket) {
	log := &journal{root: w.root}
	crash.ReportTo(func(line string) {
		log.add(line)
		log.toHook(&reply{out: channel}) // for the step's last hook
	})
	s := w.newStepWorker(channel, log)
	messages := listen(channel)

	for !s.progress.complete() {
		if s.next(messages, nil) == stepEnded {
			return
		}
	}

	// The launch runs in the background, since the step can end while the driver hangs.
	s.busy.Store(true)
	shouldStay, launched, waiting := false, make(chan struct{}), s.waiting
	crash.Go(func() {
		shouldStay = s.launch(waiting)
		close(launched)
	})
	if !s.serveUntil(messages, launched) {
		return
	}
	if s.locked.Load() && !s.step.IsExtern() {
		leave := make(chan struct{})
		if !shouldStay {
			time.AfterFunc(shortStep, func() { close(leave) })
		}
		if !s.serveUntil(messages, leave) {
			return
		}
	}
	// The lock stays with slurmstepd, whose last hook starts another worker for the release.
	s.journal.toHook(s.replyTo(channel))
}

// serveUntil returns false if the step has ended before done was closed.
func (s *stepWorker) serveUntil(messages <-chan message, done <-chan struct{}) bool {
	for {
		if last := s.next(messages, done); last != otherEvent {
			return last == waitEnded
		}
	}
}

type event int

const (
	otherEvent event = iota
	waitEnded
	stepEnded // the worker has done its part, and must exit
)

// next waits for one event, and acts on it.
func (s *stepWorker) next(messages <-chan message, done <-chan struct{}) event {
	var allGone <-chan time.Time
	if s.progress.allGone() {
		allGone = time.After(releaseTimeout)
	}
	select {
	case <-done:
		return waitEnded
	case task := <-s.processes.ended:
		s.progress.processEnded(task)
		return otherEvent
	case m := <-messages:
		return s.hear(m)
	case <-allGone:
		// This restores nothing. The lock stays with slurmstepd, whose last hook starts another worker.
		s.logUse(nil)
		s.journal.toHook(s.replyTo(s.channel))
		return stepEnded
	}
}

func (s *stepWorker) hear(m message) event {
	switch m.kind {
	case processMessage:
		isNew := s.progress.name(m.task)
		if isNew {
			s.processes.add(m.task, m.pid)
		}
	case taskMessage:
		if !s.step.IsExtern() {
			s.replyTo(m.from).deadline(placementTimeout)
		}
		s.waiting = append(s.waiting, m.from)
		s.progress.heard[m.task] = true
	case exitedMessage:
		s.progress.heard[m.task] = true
	case placedMessage:
		s.progress.placed = true
	case releaseMessage:
		s.release(s.replyTo(m.from))
		return stepEnded
	case deadMessage:
		s.releaseAlone()
		return stepEnded
	}
	return otherEvent
}

func (s *stepWorker) replyTo(to socket) *reply { return &reply{out: to, host: s.node} }

func (s *stepWorker) release(hook *reply) {
	s.logUse(nil)
	s.journal.toHook(hook)
	// Only this process's exit can end a driver call that hangs, and free that GPU's lock. The
	// hook gets no verdict, and so starts another worker.
	if s.busy.Load() {
		return
	}
	if s.locked.Load() {
		hook.deadline(s.gpus.Deadlines().Release)
		failures := s.gpus.Release(s.step)
		s.journal.toHook(hook)
		hook.report(failures...)
	}
	hook.verdict(true)
}

// releaseAlone is the release after slurmstepd's death. Its lines reach only syslog.
func (s *stepWorker) releaseAlone() {
	s.logUse(nil)
	for _, err := range s.gpus.Release(s.step) {
		s.journal.add(err.Error())
	}
}
