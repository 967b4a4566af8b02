package worker

import (
	"sync"

	"gpu_cmode/internal/syslog"
)

// journal keeps lines for slurmd's log, which only a hook can write, until a hook listens.
type journal struct {
	mu     sync.Mutex
	unsent []string
}

func (j *journal) add(text string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.unsent = append(j.unsent, text)
}

func (j *journal) flush(send func(text string) bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for len(j.unsent) > 0 && send(j.unsent[0]) {
		j.unsent = j.unsent[1:]
	}
}

func (j *journal) toHook(hook *reply) {
	j.flush(hook.tryLog)
}

// toSyslog is for the lines that no hook is left to take.
func (j *journal) toSyslog(root string) {
	j.flush(func(text string) bool { return syslog.Send(root, printable(text)) == nil })
}
