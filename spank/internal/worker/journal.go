package worker

import (
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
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
	j.flush(func(text string) bool { return hook.line("log", text) })
}

// toSyslog is for the lines that no hook is left to take.
func (j *journal) toSyslog(root string) {
	j.flush(func(text string) bool {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return false
		}
		defer socket(fd).close()
		const daemonNotice = 3<<3 | 5
		line := fmt.Sprintf("<%d>gpu_cmode: %s", daemonNotice, printable(text))
		return unix.Sendto(fd, []byte(line), unix.MSG_DONTWAIT, &unix.SockaddrUnix{Name: root + "/dev/log"}) == nil
	})
}
