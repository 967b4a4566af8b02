package cmode

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/reconcile"
	"gpu_cmode/internal/timed"
)

// Status is one GPU as an administrator sees it.
type Status struct {
	nvidia.GPU
	Path      string         // empty if the driver could not even name the GPU
	Mode      nvidia.Mode    // empty under MIG, or if the driver does not say
	Expected  nvidia.Mode    // empty if any mode is right
	Idle      nvidia.Mode    // what it has once no step holds it
	Unmanaged bool           // it is not Slurm's
	Pending   bool           // it has yet to get the expected mode, since jobs were running at a reset
	Holders   []claims.Claim // the live ones, innermost first
	// Fault says why the GPU's next job would be refused, or would fail.
	Fault error
	MPS   mps.Status
}

// CheckState returns an error if anyone but root could have written the claims, if /run has no room for another claim,
// or if an MPS daemon's record cannot be read. Status reports a GPU's record that cannot be read.
func (n *Node) CheckState() error {
	dir := n.Store.Dir
	if err := dir.Check(); err != nil {
		return err
	}
	if err := dir.CheckRoom(len(n.cards().Files.Devices)); err != nil {
		return err
	}
	return n.daemons.CheckRecords(dir.Steps()...)
}

// Status reports every GPU in device order. It changes nothing. A call that hangs for one GPU holds up no other.
func (n *Node) Status(node inventory.Inventory) (all []Status, err error) {
	if err := cmp.Or(n.Store.Dir.Check(), node.DriverErr); err != nil {
		return nil, err
	}
	for _, fault := range n.faultsOfList(node) {
		all = append(all, Status{GPU: nvidia.GPU{Device: -1}, Fault: fault})
	}
	ctx, stop := n.timeouts.full.start()
	defer stop()
	cards := node.GPUs.Named()
	calls := make([]*timed.Call[Status], len(cards))
	for i, card := range cards {
		calls[i] = timed.Start(func() (Status, error) { return n.status(card), nil })
	}
	for i, card := range cards {
		s, late := calls[i].Wait(ctx)
		if late != nil {
			s = n.recordedStatus(card)
		}
		s.GPU, s.Path = card, nvidia.Path(card.Device)
		if err := cmp.Or(late, s.Fault); err != nil {
			s.Fault = fmt.Errorf("%s: %w", s.Path, n.blame(card.Device, err))
		}
		all = append(all, s)
	}
	slices.SortStableFunc(all, func(a, b Status) int { return a.Device - b.Device })
	return all, nil
}

// faultsOfList returns an error for each GPU that the driver cannot name, or else for each record that has no GPU.
func (n *Node) faultsOfList(node inventory.Inventory) (faults []error) {
	for _, gpu := range node.GPUs {
		if gpu.Err != nil {
			faults = append(faults, fmt.Errorf("GPU at index %d: %w", gpu.Index, gpu.Err))
		}
	}
	if faults != nil {
		return faults
	}
	devices, _ := n.Store.Recorded()
	for _, device := range devices {
		if _, found := node.GPUs.Find(device); !found {
			const format = "%s has a record, but %w: repair the GPU or, if it is gone for good, remove %s"
			path := n.Store.RecordPath(device)
			faults = append(faults, fmt.Errorf(format, nvidia.Path(device), nvidia.ErrNoSuchGPU, path))
		}
	}
	return faults
}

// status looks at all that a launch would need: the GPU's lock, its record, the driver and its MPS daemon.
func (n *Node) status(card nvidia.GPU) Status {
	unlock, err := n.Store.LockToRead(card.Device)
	if err != nil {
		return Status{Fault: err}
	}
	s := n.recordedStatus(card)
	if !card.MIG {
		s.Mode, err = n.lookup.Driver.Mode(card.UUID)
	}
	if s.Unmanaged {
		err = nil // no job needs it
	}
	s.Idle = cmp.Or(s.Idle, s.Mode)
	s.Pending = n.Store.Pending(card.Device) != nil && s.Holders == nil && s.Expected.StricterThan(s.Mode)
	unlock()

	// It waits only briefly: a user can stop a daemon, and must not make the node look hung.
	s.MPS = n.daemons.Status(card.Device, min(n.timeouts.full.work/2, 3*time.Second))
	s.Fault = cmp.Or(err, s.Fault, s.MPS.Err)
	return s
}

// recordedStatus returns what the files say of a GPU.
func (n *Node) recordedStatus(card nvidia.GPU) Status {
	record, err := n.Store.Load(card.Device)
	if err != nil {
		return Status{Fault: err}
	}
	live, _ := n.Store.Split(record)
	s := Status{Unmanaged: n.cards().IsUnmanaged(card.Device), Holders: claims.InnermostFirst(live)}
	isStale, err := reconcile.IsStale(card, record, live)
	if isStale {
		record = claims.Record{}
	}
	if !card.MIG {
		s.Idle = cmp.Or(n.reconciler.DefaultOf(card.Device), record.Restore)
		s.Expected = cmp.Or(claims.ModeOf(live), record.Restore, s.Idle)
	}
	if record.Failure != "" && err == nil {
		const advice = "once the card works, run gpu-cmode reset"
		err = fmt.Errorf("the driver did not accept the last change of its mode (%s): %s", record.Failure, advice)
	}
	for _, c := range live {
		err = cmp.Or(err, n.daemons.CheckRecords(c.Dir))
	}
	s.Fault = err
	return s
}
