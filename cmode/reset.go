package cmode

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/reconcile"
)

// Reset gives each GPU the mode of its live claims, or else the node's default. If that would make a GPU
// stricter, it calls running; while any job runs, the reset of that GPU is left pending.
func (n *Node) Reset(node inventory.Inventory, running func() []uint32) (failures []error) {
	failures = n.resetDevices(node.GPUs.Named().Devices(), running)
	if node.DriverErr != nil {
		return append(failures, node.DriverErr)
	}
	return slices.Concat(n.faultsOfList(node), failures)
}

// ResetRecorded is Reset for a node that allows no mode. It undoes only what jobs have left from
// before that, and needs no driver if there is nothing.
func (n *Node) ResetRecorded(running func() []uint32) (failures []error) {
	devices, err := n.Store.Recorded()
	if err != nil {
		return []error{err}
	}
	return n.resetDevices(devices, running)
}

func (n *Node) resetDevices(devices []int, running func() []uint32) (failures []error) {
	if err := n.Store.Dir.Create(); err != nil && !errors.Is(err, unix.ENOSPC) {
		return []error{err}
	}
	failures = n.daemons.Repair(n.Store.EndedSteps())

	ctx, stop := n.timeouts.full.start()
	defer stop()
	running = sync.OnceValue(running)
	occasion := reconcile.Occasion{Resets: true, Retests: true, MayTighten: func() bool { return len(running()) == 0 }}
	for _, a := range n.putBack(ctx, attemptsFor(devices, occasion)) {
		if a.Later != "" {
			a.err = cmp.Or(a.err, n.leavePending(a, running()))
		}
		if a.err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", nvidia.Path(a.device), a.err))
		}
	}
	if len(n.Store.PendingDevices()) == 0 {
		n.Store.ForgetJobsAtReset()
	}
	return failures
}

func (n *Node) leavePending(a attempt, running []uint32) error {
	if err := n.Store.SetPending(a.device, a.Card.Index, running); err != nil {
		return err
	}
	when := "for the jobs that run now, and is " + string(a.Later) + " for later ones"
	if n.slurm.JobsCanShareGPUs() {
		when = "since jobs can share it: to make it " + string(a.Later) + ", run gpu-cmode reset when the node is idle"
	}
	stays := a.Restore
	if stays == a.Later {
		stays = a.Mode
	}
	n.log(fmt.Sprintf("reset: %s (%s): stays %s %s", a.Card.UUID, nvidia.Path(a.device), stays, when))
	return nil
}
