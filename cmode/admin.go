package cmode

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/timed"
)

// Status is one GPU as an administrator sees it.
type Status struct {
	GPU
	Path     string // empty if the driver could not even name the GPU
	Mode     Mode   // empty under MIG, or with Err
	Expected Mode   // empty if any mode is right
	Holders  []Holder
	Err      error
	Daemon   *mps.Daemon // the one that serves it, if any
}

// Holder is a live claim.
type Holder struct {
	Step
	Mode Mode
}

// CheckState returns an error if anyone but root could have written the claims.
func (n *Node) CheckState() error { return n.state.check() }

// Status reports every GPU in device order, with its holders from the innermost out. It
// changes nothing.
func (n *Node) Status() ([]Status, error) {
	if err := n.state.check(); err != nil {
		return nil, err
	}
	return n.eachGPU(n.readRecord, func(gpu GPU) (Mode, error) { return n.driver.Mode(gpu.UUID) })
}

func (n *Node) readRecord(s *Status) error {
	r, err := n.state.load(s.Device)
	if err == nil && !s.MIG {
		s.Expected = n.settings.Default
	}
	if r == nil {
		return err
	}
	live, _ := n.state.split(r)
	s.Expected = r.wanted(live)
	slices.SortStableFunc(live, func(a, b claim) int { return b.rank() - a.rank() })
	for _, c := range live {
		s.Holders = append(s.Holders, Holder{c.Step, c.Mode})
		if daemon, ok := mps.Serving(n.state.stepDir(c.Folder), []int{s.Device}); ok {
			s.Daemon = &daemon
		}
	}
	return nil
}

// Reset puts every GPU into the mode of its live claims, or else into the site's default.
// With default=previous it leaves alone a GPU that has no record. Of its results only GPU,
// Path and Err say anything.
func (n *Node) Reset() ([]Status, error) {
	if err := n.state.create(); err != nil && !errors.Is(err, unix.ENOSPC) {
		return nil, err
	}
	defer n.state.sweep()
	ctx, stop := limit(n.settings.Timeout)
	defer stop()
	daemons := n.startStopping(func(string) bool { return true })
	gpus, err := n.eachGPU(func(*Status) error { return nil }, func(gpu GPU) (Mode, error) { return "", n.reset(gpu) })
	return gpus, cmp.Or(err, errors.Join(daemons(ctx)...))
}

func (n *Node) reset(gpu GPU) error {
	// Where /run has no room for the lock, nobody else can claim the GPU either.
	if unlock, err := n.state.lock(gpu.Device, unix.LOCK_EX); err == nil {
		defer unlock()
	} else if !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.ENOENT) {
		return err
	}
	r, err := n.state.load(gpu.Device)
	switch {
	case r != nil:
		r.Restore = cmp.Or(n.settings.Default, r.Restore)
		return n.settle(gpu.Device, r, "reset")
	case err != nil || n.settings.Default == "":
		return err
	}
	return n.change(gpu.Device, &record{UUID: gpu.UUID}, n.settings.Default, "reset")
}

// eachGPU lists the GPUs, and for each calls local and then, unless MIG is on, remote,
// which may hang. The GPUs do not wait for one another.
func (n *Node) eachGPU(local func(*Status) error, remote func(GPU) (Mode, error)) ([]Status, error) {
	ctx, stop := limit(n.settings.Timeout)
	defer stop()
	gpus, err := n.list(ctx)
	if err != nil {
		return nil, err
	}
	ctx, stop = limit(n.settings.Timeout)
	defer stop()
	all := make([]Status, len(gpus))
	calls := make([]*timed.Call[Mode], len(gpus))
	for i, gpu := range gpus {
		s := &all[i]
		if gpu.err != nil {
			s.Device, s.Err = -1, fmt.Errorf("GPU at index %d: %w", i, gpu.err)
			continue
		}
		s.GPU, s.Path = gpu.GPU, devicePath(gpu.Device)
		if s.Err = local(s); !s.MIG {
			calls[i] = timed.Start(func() (Mode, error) { return remote(gpu.GPU) })
		}
	}
	for i, call := range calls {
		if s := &all[i]; call != nil {
			if s.Mode, err = call.Wait(ctx); err != nil {
				s.Err = fmt.Errorf("%s: %w", s.Path, err)
			}
		}
	}
	slices.SortStableFunc(all, func(a, b Status) int { return a.Device - b.Device })
	return all, nil
}
