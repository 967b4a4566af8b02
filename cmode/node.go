// Package cmode holds the rules of gpu_cmode: the claims that decide each GPU's mode, and how
// they are made and released. It calls neither Slurm nor NVML itself.
package cmode

import (
	"sync"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/slurmconf"
)

// Node is the GPUs of this host and the claims on them.
//
// Its methods return within about Settings.Timeout, but a driver call that hangs stays
// behind and keeps its GPU's lock, since it may yet take effect. A Node is therefore for a
// process that ends with one step or one command.
type Node struct {
	settings config.Settings
	slurm    slurmconf.Node
	limits   limits
	driver   nvidia.Driver
	log      func(line string)
	root     string
	dir      rundir.Dir
	probe    func(root string, paths []string) inventory.Answer // tests replace it, to play the device cgroup

	readCards sync.Once
	inventory inventory.Inventory

	Notes    Notes
	records  *records
	dues     dues
	lookup   *inventory.Lookup
	steps    *steps
	lastRead sync.Map // by device number, the mode that the driver last reported before a change
	daemons  *mps.Keeper
}

// NewNode returns the host whose /dev and /run are under root. Each change of a mode is
// one call of log, possibly from several goroutines.
func NewNode(root string, settings config.Settings, slurm slurmconf.Node, driver nvidia.Driver, log func(line string)) *Node {
	if slurm.Count("shard") > 0 {
		settings.Default = settings.DefaultWithShards()
	}
	dir := rundir.Under(root)
	n := &Node{
		settings: settings,
		limits:   limitsFor(settings.Timeout, slurm),
		slurm:    slurm,
		driver:   driver,
		log:      log,
		root:     root,
		dir:      dir,
		probe:    inventory.Probe,
		Notes:    Notes{dir},
		records:  &records{dir: dir, write: rundir.Write, remove: rundir.Remove},
		dues:     dues{dir, slurm.MayShareGPUs() || slurm.NoConsume() || slurm.Linear},
		lookup:   &inventory.Lookup{Driver: driver},
		steps:    &steps{dir: dir},
	}
	n.daemons = &mps.Keeper{Dir: n.dir, IsLive: n.steps.isLive, StopLimit: n.limits.ofDaemonStop(), NvidiaPath: settings.NvidiaPath, Log: log}
	return n
}
