package cmode

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/fence"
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
	// DaemonDied says that Daemon has died under the steps that hold it.
	DaemonDied bool
	// Warning is about MPS daemons that keep failing to start on it.
	Warning string
}

// Holder is a live claim.
type Holder struct {
	Step
	Mode Mode
}

// CheckState returns an error if anyone but root could have written the claims, or if an MPS
// daemon's record cannot be read. Status reports a GPU's.
func (n *Node) CheckState() error {
	first := n.dir.Check()
	for _, folder := range n.dir.Steps() {
		_, err := mps.List(n.dir.Step(folder))
		first = cmp.Or(first, err)
	}
	return first
}

// Status reports every GPU in device order, with its holders from the innermost out. It
// changes nothing.
func (n *Node) Status() ([]Status, error) {
	if err := n.dir.Check(); err != nil {
		return nil, err
	}
	daemons, _ := n.daemonsIn(n.dir.Steps()) // recordedStatus reports that, for the GPUs concerned
	return n.eachGPU(func(gpu GPU) Status {
		s := n.recordedStatus(gpu)
		if daemon := daemons.on(gpu.Device); daemon.service != nil {
			s.Daemon, s.DaemonDied = &daemon.Daemon, daemon.died
		}
		s.Warning = n.mpsWarning(gpu.Device)
		return s
	}, func(gpu GPU) (Mode, error) { return n.driver.Mode(gpu.UUID) })
}

// recordedStatus returns what the files say of a GPU.
func (n *Node) recordedStatus(gpu GPU) (s Status) {
	r, err := n.load(gpu.Device)
	if err != nil {
		return Status{Err: err}
	}
	if r == nil && gpu.MIG {
		return Status{}
	}
	if r == nil {
		return Status{Expected: n.settings.Default}
	}
	live, _ := n.split(r)
	s.Expected = r.wanted(live)
	slices.SortStableFunc(live, func(a, b claim) int { return b.rank() - a.rank() })
	for _, c := range live {
		s.Holders = append(s.Holders, Holder{c.Step, c.Mode})
		_, err := mps.List(n.dir.Step(c.Folder))
		s.Err = cmp.Or(s.Err, err)
	}
	return s
}

// Reset puts every GPU into the mode of its live claims, or else into the site's default.
// With default=previous it leaves alone a GPU that has no record. Of its results only GPU,
// Path and Err say anything.
func (n *Node) Reset() ([]Status, error) {
	if err := n.dir.Create(); err != nil && !errors.Is(err, unix.ENOSPC) {
		return nil, err
	}
	defer n.sweep()
	failures := n.mendDaemons(n.endedSteps())
	gpus, err := n.eachGPU(func(GPU) Status { return Status{} }, func(gpu GPU) (Mode, error) {
		return "", n.restore(selected{device: gpu.Device, resetUUID: gpu.UUID})
	})
	return gpus, cmp.Or(err, errors.Join(failures...))
}

// eachGPU lists the GPUs, and for each calls fromFiles and then, unless MIG is on, fromDriver,
// which may hang. The GPUs do not wait for one another.
func (n *Node) eachGPU(fromFiles func(GPU) Status, fromDriver func(GPU) (Mode, error)) ([]Status, error) {
	ctx, stop := n.limits.full.start()
	defer stop()
	gpus, err := n.list(ctx)
	if err != nil {
		return nil, err
	}
	ctx, stop = n.limits.full.start()
	defer stop()
	all := make([]Status, len(gpus))
	calls := make([]*timed.Call[Mode], len(gpus))
	for i, listed := range gpus {
		if listed.Err != nil {
			all[i] = Status{GPU: GPU{Device: -1}, Err: fmt.Errorf("GPU at index %d: %w", i, listed.Err)}
			continue
		}
		gpu := GPU{Device: listed.Device, UUID: listed.UUID, MIG: listed.MIG}
		all[i] = fromFiles(gpu)
		all[i].GPU, all[i].Path = gpu, fence.Path(gpu.Device)
		if !gpu.MIG {
			calls[i] = timed.Start(func() (Mode, error) { return fromDriver(gpu) })
		}
	}
	for i, call := range calls {
		if call == nil {
			continue
		}
		if all[i].Mode, err = call.Wait(ctx); err != nil {
			all[i].Err = fmt.Errorf("%s: %w", all[i].Path, err)
		}
	}
	slices.SortStableFunc(all, func(a, b Status) int { return a.Device - b.Device })
	return all, nil
}
