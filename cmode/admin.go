package cmode

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// This file is for the command gpu-cmode. None of it runs for a job.

// Status is one GPU as an administrator sees it.
type Status struct {
	nvidia.GPU
	Path     string      // empty if the driver could not even name the GPU
	Mode     nvidia.Mode // empty under MIG, or if the driver does not say
	Expected nvidia.Mode // empty if any mode is right
	Idle     nvidia.Mode // what it has once no step holds it
	Spare    bool        // it is not Slurm's
	Due      bool        // a reset has postponed the change to the expected mode
	Holders  []Holder
	// Fault says why the GPU's next job would be refused, or would fail.
	Fault error
	MPS   mps.Status
}

// Holder is a live claim.
type Holder struct {
	Step
	Mode nvidia.Mode
}

// CheckState returns an error if anyone but root could have written the claims, if there is no
// room for another, or if an MPS daemon's record cannot be read. Status reports a GPU's.
func (n *Node) CheckState() error {
	if err := n.dir.Check(); err != nil {
		return err
	}
	if err := n.dir.CheckRoom(len(n.cards().Files.Devices)); err != nil {
		return err
	}
	return n.daemons.CheckRecords(n.dir.Steps()...)
}

// Status reports every GPU in device order, with its holders from the innermost out. It
// changes nothing.
func (n *Node) Status(node inventory.Inventory) ([]Status, error) {
	if err := n.dir.Check(); err != nil {
		return nil, err
	}
	return n.eachGPU(node, n.status)
}

// status meets what a launch would: the GPU's lock, its record, the driver and its daemons.
func (n *Node) status(card nvidia.GPU) Status {
	unlock, err := n.records.lock(card.Device, rundir.LockIfUsed)
	if err != nil {
		return Status{Fault: err}
	}
	s := n.recordedStatus(card)
	if !card.MIG {
		s.Mode, err = n.driver.Mode(card.UUID)
	}
	if s.Idle = cmp.Or(s.Idle, s.Mode); s.Spare {
		err = nil // no job needs it
	}
	s.Due = n.dues.has(card.Device) && s.Holders == nil && s.Expected.StricterThan(s.Mode)
	unlock()

	// It waits only briefly: a user can stop a daemon, and must not make the node look hung.
	s.MPS = n.daemons.Status(card.Device, min(n.limits.full.work/2, 3*time.Second))
	s.Fault = cmp.Or(err, s.Fault, s.MPS.Err)
	return s
}

// recordedStatus returns what the files say of a GPU.
func (n *Node) recordedStatus(card nvidia.GPU) (s Status) {
	r, err := n.records.load(card.Device)
	if err != nil {
		return Status{Fault: err}
	}
	live, _ := n.steps.split(r)
	void := r == nil
	if !void {
		void, s.Fault = r.isVoid(card, live)
	}
	switch s.Spare = n.cards().IsUnmanaged(card.Device); {
	case card.MIG, void && s.Spare:
	case void:
		s.Expected = n.settings.Default.Or("")
		s.Idle = s.Expected
	default:
		s.Expected, s.Idle = r.wanted(live), n.settings.Default.Or(r.Restore)
	}
	slices.SortStableFunc(live, func(a, b claim) int { return b.rank() - a.rank() })
	for _, c := range live {
		s.Holders = append(s.Holders, Holder{c.Step, c.Mode})
		err := n.daemons.CheckRecords(c.Folder)
		s.Fault = cmp.Or(s.Fault, err)
	}
	return s
}

// Reset puts every GPU into the mode of its live claims, or else into the site's default.
// With default=previous it leaves alone a GPU that has no record. Of its results only GPU,
// Path, Spare and Fault say anything. It calls running only if it would make a GPU stricter.
func (n *Node) Reset(node inventory.Inventory, running func() []uint32) ([]Status, error) {
	if err := n.dir.Create(); err != nil && !errors.Is(err, unix.ENOSPC) {
		return nil, err
	}
	defer n.sweep()
	running = sync.OnceValue(running)
	failures := n.daemons.Repair(n.steps.ended())
	gpus, err := n.eachGPU(node, func(card nvidia.GPU) Status {
		return Status{Spare: n.cards().IsUnmanaged(card.Device), Fault: n.reset(card, running)}
	})
	n.forgetJobsIfNothingIsDue()
	return gpus, cmp.Or(err, errors.Join(failures...))
}

// forgetJobsIfNothingIsDue removes the keepID files that no epilog has removed. A slurmd that started without the plugin runs no epilog for it.
func (n *Node) forgetJobsIfNothingIsDue() {
	if len(n.dues.all()) == 0 {
		for _, job := range n.dues.kept() {
			_ = os.Remove(n.dues.keepPath(uint32(job)))
		}
	}
}

// Repair puts back only what ended steps have left. It needs no driver if there is nothing.
func (n *Node) Repair() (failures []error) {
	ctx, stop := n.limits.full.start()
	defer stop()
	devices, err := n.records.devices()
	if err != nil {
		return []error{err}
	}
	failures = n.daemons.Repair(n.steps.ended())
	var gpus []selected
	for _, device := range devices {
		r, err := n.records.load(device)
		if err != nil {
			failures = append(failures, err)
		} else if r != nil {
			gpus = append(gpus, n.selectGPU(device, r))
		}
	}
	return append(failures, n.startRestoring(gpus)(ctx)...)
}

// eachGPU calls work for each GPU, which may hang. They do not wait for one another.
func (n *Node) eachGPU(node inventory.Inventory, work func(nvidia.GPU) Status) ([]Status, error) {
	gpus := node.GPUs
	if node.DriverErr != nil {
		return nil, node.DriverErr
	}
	ctx, stop := n.limits.full.start()
	defer stop()
	var all []Status
	calls := map[nvidia.GPU]*timed.Call[Status]{}
	for i, gpu := range gpus {
		if gpu.Err != nil {
			all = append(all, Status{GPU: nvidia.GPU{Device: -1}, Fault: fmt.Errorf("GPU at index %d: %w", i, gpu.Err)})
		} else {
			calls[gpu] = timed.Start(func() (Status, error) { return work(gpu), nil })
		}
	}
	if all == nil {
		all = n.recordsWithoutGPU(gpus)
	}
	for card, call := range calls {
		s, late := call.Wait(ctx)
		if late != nil {
			s = n.recordedStatus(card)
		}
		s.GPU, s.Path = card, nvidia.Path(card.Device)
		if err := cmp.Or(late, s.Fault); err != nil {
			s.Fault = fmt.Errorf("%s: %w", s.Path, n.records.blame(s.Path, err))
		}
		all = append(all, s)
	}
	slices.SortStableFunc(all, func(a, b Status) int { return a.Device - b.Device })
	return all, nil
}

// recordsWithoutGPU returns a fault for each record that no epilog can clear away.
func (n *Node) recordsWithoutGPU(gpus nvidia.GPUs) (faults []Status) {
	devices, _ := n.records.devices()
	for _, device := range devices {
		if _, found := gpus.Find(device); !found {
			faults = append(faults, Status{GPU: nvidia.GPU{Device: -1}, Fault: fmt.Errorf("%s has a record, but %w: repair the GPU or, if it is gone for good, remove %s",
				nvidia.Path(device), nvidia.ErrNoSuchGPU, n.records.path(device))})
		}
	}
	return faults
}
