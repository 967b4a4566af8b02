package worker

import (
	"errors"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/crash"
)

// processWatch reports the end of each task's process. The worker is not their parent, so it
// needs Linux 5.3. An older kernel reports nothing, but there Slurm does not wait for the worker.
type processWatch struct {
	epoll int
	ended chan int // task numbers
}

func newProcessWatch() processWatch {
	w := processWatch{ended: make(chan int)}
	w.epoll, _ = unix.EpollCreate1(unix.EPOLL_CLOEXEC) // without it, add does nothing
	crash.Go(w.wait)
	return w
}

func (w processWatch) add(task, pid int) {
	fd, err := unix.PidfdOpen(pid, 0)
	if isGone(err) {
		crash.Go(func() { w.ended <- task })
	} else if err == nil {
		event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT, Fd: int32(task)}
		_ = unix.EpollCtl(w.epoll, unix.EPOLL_CTL_ADD, fd, &event)
	}
}

// isGone reports whether an error of pidfd_open means that the process has been reaped. Its number
// can stay in use, as the first task's does for the others' process group. Linux 6.12 then answers EINVAL.
// Later kernels answer ENOENT if a thread has got the number.
func isGone(err error) bool {
	return errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT)
}

func (w processWatch) wait() {
	events := make([]unix.EpollEvent, 64)
	for {
		count, err := unix.EpollWait(w.epoll, events, -1)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return
		}
		for i := range count {
			w.ended <- int(events[i].Fd)
		}
	}
}
