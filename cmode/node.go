package cmode

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/timed"
)

// Node is the GPUs of this host and the claims on them.
//
// Its methods return within about Settings.Timeout, but a driver call that hangs stays
// behind and keeps its GPU's lock, since it may yet take effect. A Node is therefore for a
// process that ends with one step or one command.
type Node struct {
	settings Settings
	driver   Driver
	log      func(line string)
	root     string
	state    state
	access   func(path string, mode uint32) error

	described sync.Map // the UUIDs that the driver has named
	memory    memory
}

// NewNode returns the host whose /dev and /run are under root. Each change of a mode is
// one call of log, possibly from several goroutines.
func NewNode(root string, settings Settings, driver Driver, log func(line string)) *Node {
	return &Node{
		settings: settings,
		driver:   driver,
		log:      log,
		root:     root,
		state:    newState(root + "/run/gpu_cmode"),
		access:   unix.Access,
	}
}

// lateError is also for the wait for a GPU's lock: only the driver keeps a holder that long.
type lateError time.Duration

func (e lateError) Error() string {
	return fmt.Sprintf("the driver did not answer within %gs", time.Duration(e).Seconds())
}

func (lateError) Unwrap() error { return context.DeadlineExceeded }

func limit(timeout time.Duration) (ctx context.Context, stop func()) {
	return timed.Limit(timeout, lateError(timeout))
}

// startCall starts work that has no result.
func startCall(work func() error) *timed.Call[struct{}] {
	return timed.Start(func() (struct{}, error) { return struct{}{}, work() })
}
