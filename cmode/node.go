// Package cmode has the four events that concern a node's GPUs, each in a file of its own: a step
// starts (start.go), a step or a job ends (end.go), a reset (reset.go) and a status (status.go).
// An event chooses its GPUs, and waits for them no longer than its timeout. Package reconcile sets their modes.
package cmode

import (
	"sync"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/reconcile"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/slurmconf"
)

// Node is the GPUs of this host and the claims on them.
//
// Its methods return within about Settings.Timeout, but a driver call that hangs stays
// behind and keeps its GPU's lock, since it may yet take effect. A Node is therefore for a
// process that ends with one step or one command.
type Node struct {
	Store *claims.Store

	root     string
	settings config.Settings
	slurm    slurmconf.Node
	timeouts timeouts
	log      func(line string)
	probe    func(root string, paths []string) inventory.Answer // tests replace it, to play the device cgroup

	cards      func() inventory.Inventory // without the driver's list; only the first call reads it
	lookup     *inventory.Lookup
	reconciler *reconcile.Reconciler
	daemons    *mps.Keeper
}

// NewNode returns the host whose /dev and /run are under root. Each change of a mode is
// one call of log, possibly from several goroutines.
func NewNode(
	root string, settings config.Settings, slurm slurmconf.Node, driver nvidia.Driver, log func(line string),
) *Node {
	if slurm.Count("shard") > 0 {
		settings.Default = settings.DefaultWithShards()
	}
	n := &Node{
		Store:    &claims.Store{Dir: rundir.Under(root)},
		root:     root,
		settings: settings,
		slurm:    slurm,
		timeouts: timeoutsFor(settings.Timeout, slurm),
		log:      log,
		probe:    inventory.Probe,
		lookup:   &inventory.Lookup{Driver: driver},
	}
	n.cards = sync.OnceValue(func() inventory.Inventory { return inventory.Read(root, slurm, n.probe) })
	n.reconciler = &reconcile.Reconciler{
		Store: n.Store, Lookup: n.lookup, Cards: n.cards, Default: settings.Default, Log: log,
	}
	n.daemons = &mps.Keeper{
		Dir: n.Store.Dir, IsLive: n.Store.IsLive, StopLimit: n.timeouts.ofDaemonStop(),
		NvidiaPath: settings.NvidiaPath, Log: log,
	}
	return n
}

// Inventory returns the node's cards. It starts the driver first, since that may make the device files.
func (n *Node) Inventory() inventory.Inventory {
	ctx, stop := n.timeouts.full.start()
	defer stop()
	gpus, err := n.lookup.List(ctx)
	return n.cards().WithDriver(gpus, err)
}
