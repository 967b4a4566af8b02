// Package timed waits for work that may never end, such as a call of a driver that hangs.
package timed

import (
	"context"
	"sync/atomic"
	"time"

	"gpu_cmode/internal/crash"
)

const (
	tick = 250 * time.Millisecond
	// A tick that takes this long shows that Slurm has suspended the process.
	suspension = time.Second
)

// Limit returns a context that ends with cause once the process has been running for
// limit. Time for which it was suspended does not count.
func Limit(limit time.Duration, cause error) (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	left := new(atomic.Int64)
	left.Store(int64(limit))
	ctx = context.WithValue(ctx, leftKey{}, left)
	crash.Go(func() {
		defer cancel(cause)
		for Left(ctx) > 0 {
			began := time.Now()
			select {
			case <-ctx.Done():
				return
			case <-time.After(min(Left(ctx), tick)):
			}
			if passed := time.Since(began); passed < suspension {
				left.Add(-int64(passed))
			}
		}
	})
	return ctx, func() { cancel(cause) }
}

type leftKey struct{}

// Left returns how much remains of a Limit, or up to a tick more.
func Left(ctx context.Context) time.Duration {
	return max(time.Duration(ctx.Value(leftKey{}).(*atomic.Int64).Load()), 0)
}

// Call is work that has been started.
type Call[T any] struct {
	done   chan struct{}
	result T
	err    error
}

// Start starts work.
func Start[T any](work func() (T, error)) *Call[T] {
	c := &Call[T]{done: make(chan struct{})}
	crash.Go(func() {
		c.result, c.err = work()
		close(c.done) // not deferred: after a panic, the empty result would pass for a success
	})
	return c
}

// Wait returns the work's result or, if ctx ends first, its cause. The work then goes on.
func (c *Call[T]) Wait(ctx context.Context) (T, error) {
	select {
	case <-c.done:
	case <-ctx.Done():
	}
	select {
	case <-c.done:
		return c.result, c.err
	default:
		var none T
		return none, context.Cause(ctx)
	}
}

// Run is Start and Wait, with a Limit.
func Run[T any](limit time.Duration, cause error, work func() (T, error)) (T, error) {
	ctx, stop := Limit(limit, cause)
	defer stop()
	return Start(work).Wait(ctx)
}
