package worker

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/crash"
	"gpu_cmode/internal/timed"
)

// stepWorker lives while its step has tasks and something to put back. It never needs a hook in
// order to end: from 25.05 Slurm waits for it before the exit hook, and then drains the node.
type stepWorker struct {
	worker
	channel socket
	gpus    *cmode.Node
	plan    plan
	journal *journal

	locked    atomic.Bool // slurmstepd has the step's lock, so there may be claims
	busy      atomic.Bool // a call of the driver may be under way, and hold a GPU's lock
	useLogged sync.Once
}

func (w worker) newStepWorker(channel socket, log *journal) *stepWorker {
	p := w.ownPlan()
	// The driver is slow to start, so it does that while Slurm is still placing the tasks.
	if p.hasGPU && p.want.Mode != "" {
		timed.Start(w.driver.Count)
	}
	h := w.openHost(log.add)
	w.step = w.namedStep()
	if isExtern(w.step) {
		w.tasks = 1 // slurmstepd itself asks
	}
	return &stepWorker{worker: w, channel: channel, gpus: h.gpus, plan: w.completePlan(p, h, channel), journal: log}
}

// message is a line from slurmstepd or from a task.
type message struct {
	kind string // empty once slurmstepd is dead
	task int
	pid  int
	from socket
}

func listen(channel socket) <-chan message {
	messages := make(chan message)
	crash.Go(func() {
		defer close(messages)
		for line, from := channel.receive(); line != ""; line, from = channel.receive() {
			m := message{from: from}
			_, _ = fmt.Sscan(line, &m.kind, &m.task, &m.pid) // most lines have fewer words
			messages <- m
		}
	})
	return messages
}

// serveStep hears from every task, gives them their GPUs, and waits for the step's end.
func (w worker) serveStep(channel socket) {
	log := &journal{}
	crash.ReportTo(func(line string) {
		log.add(line)
		log.toHook(&reply{out: channel}) // for the step's last hook
		log.toSyslog(w.root)
	})
	s := w.newStepWorker(channel, log)
	var waiting []socket
	tasks, processes := newTaskList(int(s.tasks)), newProcessWatch()
	messages, launched, begun := listen(channel), make(chan struct{}, 1), false
	for {
		var allGone <-chan time.Time
		if tasks.allGone() {
			allGone = time.After(lingering)
		}
		select {
		case <-launched:
			if !s.locked.Load() || isExtern(s.step) {
				s.journal.toHook(s.replyTo(channel)) // for the step's last hook
				return
			}
		case <-allGone:
			// Under --wait-for-children the step goes on, and Slurm would tell the user
			// of a child that it does not know.
			if tasksHaveChildren(s.root) {
				continue
			}
			// This restores nothing. The lock stays with slurmstepd, whose last hook starts another worker.
			s.logUse(summary(nil))
			s.journal.toHook(s.replyTo(channel)) // for the step's last hook
			return
		case task := <-processes.ended:
			tasks.processEnded(task)
		case m := <-messages:
			switch m.kind {
			case "process":
				if tasks.name(m.task) {
					processes.add(m.task, m.pid)
				}
			case "task":
				if !isExtern(s.step) {
					s.replyTo(m.from).deadline(placement)
				}
				waiting, tasks.heard[m.task] = append(waiting, m.from), true
			case "exited":
				tasks.heard[m.task] = true
			case "placed":
				tasks.placed = true
			case "release":
				s.release(s.replyTo(m.from))
				return
			case "":
				s.releaseAlone()
				return
			}
		}
		if !begun && tasks.complete() {
			begun = true
			s.busy.Store(true)
			sockets := waiting
			crash.Go(func() {
				s.launch(sockets)
				launched <- struct{}{}
			})
		}
	}
}

func (s *stepWorker) replyTo(to socket) *reply { return &reply{out: to, host: s.node} }

func (s *stepWorker) release(hook *reply) {
	s.logUse(summary(nil))
	s.journal.toHook(hook)
	// Only our exit can end a call that hangs, and free its lock. Given no verdict, the
	// hook starts another worker.
	if s.busy.Load() {
		return
	}
	if s.locked.Load() {
		_, deadline, _ := s.gpus.Deadlines()
		hook.deadline(deadline)
		failures := s.gpus.Release(s.step)
		s.journal.toHook(hook)
		hook.report(failures...)
	}
	hook.verdict(true)
}

// releaseAlone is the release after slurmstepd's death.
func (s *stepWorker) releaseAlone() {
	s.logUse(summary(nil))
	for _, err := range s.gpus.Release(s.step) {
		s.journal.add(err.Error())
	}
	s.journal.toSyslog(s.root)
}
