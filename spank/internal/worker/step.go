package worker

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// placement is how long a task waits for the others to ask. Another plugin may hold them up.
	placement = 5 * time.Minute
	// lingering is how long the worker waits for the release once the tasks have gone.
	lingering = 2 * time.Second
)

// stepWorker lives while its step has tasks and something to put back. It never needs a hook in
// order to end: from 25.05 Slurm waits for it before the exit hook, and then drains the node.
type stepWorker struct {
	*worker
	channel socket
	plan
	locked           atomic.Bool // slurmstepd has the step's lock, so there may be claims
	busy             atomic.Bool // a call of the driver may be under way, and hold a GPU's lock
	logUse, moreTime sync.Once

	mu     sync.Mutex
	unsent []string // for slurmd's log, which only a hook can write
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
	go func() {
		defer close(messages)
		for line, from := channel.receive(); line != ""; line, from = channel.receive() {
			m := message{from: from}
			_, _ = fmt.Sscan(line, &m.kind, &m.task, &m.pid) // most lines have fewer words
			messages <- m
		}
	}()
	return messages
}

// serveStep hears from every task, gives them their GPUs, and waits for the step's end.
func (w *worker) serveStep(channel socket) {
	s := &stepWorker{worker: w, channel: channel}
	s.makePlan()
	if s.isExtern() {
		s.tasks = 1 // slurmstepd itself asks
	}
	var waiting []socket
	tasks, processes := newRoll(int(s.tasks)), newProcessWatch()
	messages, launched, begun := listen(channel), make(chan struct{}, 1), false
	for {
		var deserted <-chan time.Time
		if tasks.deserted() {
			deserted = time.After(lingering)
		}
		select {
		case <-launched:
			if !s.locked.Load() || s.isExtern() {
				s.toChannel()
				return
			}
		case <-deserted:
			// This restores nothing: under --wait-for-children the step goes on. Its lock
			// stays with slurmstepd, whose last hook starts another worker.
			s.noteUse("cancelled", nil)
			s.toChannel()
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
				s.replyTo(m.from).deadline(placement)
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
			go func(tasks []socket) {
				s.launch(tasks)
				launched <- struct{}{}
			}(waiting)
		}
	}
}

func (s *stepWorker) replyTo(to socket) *reply { return &reply{out: to, host: s.node} }

func (s *stepWorker) release(hook *reply) {
	s.noteUse("cancelled", nil)
	s.toHook(hook)
	// Only our exit can end a call that hangs, and free its lock. Given no verdict, the
	// hook starts another worker.
	if s.busy.Load() {
		return
	}
	if s.locked.Load() {
		_, deadline, _ := s.gpus.Deadlines()
		hook.deadline(deadline)
		failures := s.gpus.Release(s.step)
		s.toHook(hook)
		hook.report(failures...)
	}
	hook.verdict(true)
}

// releaseAlone is the release after slurmstepd's death.
func (s *stepWorker) releaseAlone() {
	s.noteUse("cancelled", nil)
	for _, err := range s.gpus.Release(s.step) {
		s.log(err.Error())
	}
	s.toSyslog()
}

func (s *stepWorker) log(text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unsent = append(s.unsent, text)
}

func (s *stepWorker) flush(send func(text string) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.unsent) > 0 && send(s.unsent[0]) {
		s.unsent = s.unsent[1:]
	}
}

func (s *stepWorker) toHook(hook *reply) {
	s.flush(func(text string) bool { return hook.line("log", text) })
}

// toChannel leaves the lines for the step's last hook.
func (s *stepWorker) toChannel() { s.toHook(s.replyTo(s.channel)) }

// toSyslog is for the lines that no hook is left to take.
func (s *stepWorker) toSyslog() {
	s.flush(func(text string) bool {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return false
		}
		defer socket(fd).close()
		const daemonNotice = 3<<3 | 5
		line := fmt.Sprintf("<%d>gpu_cmode: %s", daemonNotice, printable(text))
		return unix.Sendto(fd, []byte(line), unix.MSG_DONTWAIT, &unix.SockaddrUnix{Name: s.root + "/dev/log"}) == nil
	})
}
