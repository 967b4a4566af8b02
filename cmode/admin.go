package cmode

import (
	"cmp"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// Status is one GPU as an administrator sees it.
type Status struct {
	GPU
	Path     string // empty if the driver could not even name the GPU
	Mode     Mode   // empty under MIG, or with Err
	Expected Mode   // empty if any mode is right
	Holders  []Holder
	Err      error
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
	return n.eachGPU(func(s *Status) error {
		r, err := n.state.load(s.Device)
		if err == nil && !s.MIG {
			s.Expected = n.settings.Default
		}
		if r != nil {
			live, _ := n.state.split(r)
			s.Expected = r.wanted(live)
			for _, c := range live {
				s.Holders = append(s.Holders, Holder(c))
			}
			slices.SortStableFunc(s.Holders, func(a, b Holder) int { return b.depth() - a.depth() })
		}
		return err
	}, func(s Status) (Mode, error) { return n.driver.Mode(s.UUID) })
}

// Reset puts every GPU that no live step holds into the site's default; with
// default=previous it only mends. Of its results only Path and Err say anything.
func (n *Node) Reset() ([]Status, error) {
	if err := n.state.create(); err != nil {
		return nil, err
	}
	defer n.state.sweep()
	return n.eachGPU(func(*Status) error { return nil }, func(s Status) (Mode, error) { return "", n.reset(s.GPU) })
}

func (n *Node) reset(gpu GPU) error {
	unlock, err := n.state.lock(gpu.Device, unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer unlock()
	r, err := n.state.load(gpu.Device)
	if live, _ := n.state.split(r); err != nil || len(live) > 0 {
		return err
	}
	if r != nil {
		r.Restore, r.Confirmed = cmp.Or(n.settings.Default, r.Restore), ""
		return n.settle(gpu.Device, r, "reset")
	}
	if n.settings.Default == "" {
		return nil
	}
	return n.change(gpu.Device, gpu.UUID, n.settings.Default, "reset")
}

// eachGPU lists the GPUs, and for each calls local and then, unless MIG is on, remote,
// which may hang. The GPUs do not wait for one another.
func (n *Node) eachGPU(local func(*Status) error, remote func(Status) (Mode, error)) ([]Status, error) {
	count, err := start(n.settings.Timeout, n.driver.Count).wait()
	if err != nil {
		return nil, err
	}
	described := make([]*task[GPU], count)
	for i := range described {
		described[i] = start(n.settings.Timeout, func() (GPU, error) { return n.driver.Describe(i) })
	}
	all := make([]Status, count)
	asked := make([]*task[Mode], count)
	for i := range all {
		s := &all[i]
		if s.GPU, err = described[i].wait(); err != nil {
			s.Device, s.Err = -1, fmt.Errorf("GPU at index %d: %w", i, err)
			continue
		}
		s.Path = devicePath(s.Device)
		s.Err = local(s)
		if known := *s; !s.MIG {
			asked[i] = start(n.settings.Timeout, func() (Mode, error) { return remote(known) })
		}
	}
	for i, t := range asked {
		if s := &all[i]; t != nil {
			if s.Mode, err = t.wait(); err != nil {
				s.Err = fmt.Errorf("%s: %w", s.Path, err)
			}
		}
	}
	slices.SortStableFunc(all, func(a, b Status) int { return a.Device - b.Device })
	return all, nil
}
