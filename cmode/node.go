package cmode

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// Node is the GPUs of this host and the claims on them.
//
// Its methods return within Settings.Timeout, but a driver call that hangs stays behind
// and keeps its GPU's lock, since it may yet take effect. A Node is therefore for a
// process that exits soon.
type Node struct {
	settings Settings
	driver   Driver
	log      func(line string)
	state    state
	dev      string
	access   func(path string, mode uint32) error
}

// NewNode returns the host whose /dev and /run are under root. Each change of a mode is
// one call of log, possibly from several goroutines.
func NewNode(root string, settings Settings, driver Driver, log func(line string)) *Node {
	return &Node{
		settings: settings,
		driver:   driver,
		log:      log,
		state:    newState(root + "/run/gpu_cmode"),
		dev:      root + "/dev",
		access:   unix.Access,
	}
}

// task is work that may never end.
type task[T any] struct {
	deadline time.Time
	timeout  time.Duration
	done     chan struct{}
	result   T
	err      error
}

func start[T any](timeout time.Duration, work func() (T, error)) *task[T] {
	t := &task[T]{deadline: time.Now().Add(timeout), timeout: timeout, done: make(chan struct{})}
	go func() {
		defer close(t.done)
		t.result, t.err = work()
	}()
	return t
}

// wait returns the task's result, or an error at its deadline. A wait for a GPU's lock
// gets the same words as a wait for the driver: only the driver keeps a holder that long.
func (t *task[T]) wait() (T, error) {
	select {
	case <-t.done:
	case <-time.After(time.Until(t.deadline)):
	}
	select {
	case <-t.done:
		return t.result, t.err
	default:
		var none T
		return none, fmt.Errorf("the driver did not answer within %gs", t.timeout.Seconds())
	}
}
