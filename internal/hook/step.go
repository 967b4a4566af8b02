package hook

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// placement is how long a task waits for Slurm to place the others. It is a backstop: a
// slurmstepd that cannot place them ends the step.
const placement = 5 * time.Minute

// stepWorker lives as long as its step has something to put back.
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
	from socket
}

func listen(channel socket) <-chan message {
	messages := make(chan message)
	go func() {
		defer close(messages)
		for line, from := channel.receive(); line != ""; line, from = channel.receive() {
			kind, number, _ := strings.Cut(line, " ")
			task, _ := strconv.Atoi(number)
			messages <- message{kind, task, from}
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
	messages, launched := listen(channel), make(chan struct{}, 1)
	heard, placed, begun := map[int]bool{}, false, false
	for {
		select {
		case <-launched:
			if !s.locked.Load() {
				s.toSyslog()
				return
			}
		case m := <-messages:
			switch m.kind {
			case "task":
				s.replyTo(m.from).deadline(placement)
				waiting, heard[m.task] = append(waiting, m.from), true
			case "exited":
				heard[m.task] = true
			case "placed":
				placed = true
			case "release":
				s.release(s.replyTo(m.from))
				return
			case "":
				s.releaseAlone()
				return
			}
		}
		if !begun && placed && len(heard) >= int(s.tasks) {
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
	_, deadline, _ := s.gpus.Deadlines()
	hook.deadline(deadline)
	failures := s.gpus.Release(s.step)
	s.toHook(hook)
	hook.report(failures...)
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
