package worker

import (
	"sync"

	"gpu_cmode/internal/syslog"
)

// journal sends each line to syslog at once. It also keeps the line for slurmd's log,
// which only a hook can write, until a hook listens.
type journal struct {
	root string

	mu     sync.Mutex
	unsent []string
}

func (j *journal) add(text string) {
	_ = syslog.Send(j.root, printable(text)) // a host need not have a syslog
	j.mu.Lock()
	defer j.mu.Unlock()
	j.unsent = append(j.unsent, text)
}

func (j *journal) toHook(hook *reply) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for len(j.unsent) > 0 && hook.line("log", j.unsent[0]) {
		j.unsent = j.unsent[1:]
	}
}
