// Package cmode holds the rules of gpu_cmode: the claims that decide each GPU's mode, and how
// they are made and released. It calls neither Slurm nor NVML itself.
package cmode

import (
	"sync"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/config"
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
	daemons  *mps.Keeper

	// Tests replace these, to play the fence and to stop a process at each change of a file.
	access func(path string, mode uint32) error
	write  func(path string, content rundir.Content) error
	remove func(path string) error

	waiting sync.Map // the paths of the GPUs for whose lock we wait
	indices sync.Map // by device number, the index at which the driver last named it
	memory  memory
}

// NewNode returns the host whose /dev and /run are under root. Each change of a mode is
// one call of log, possibly from several goroutines.
func NewNode(root string, settings config.Settings, slurm slurmconf.Node, driver nvidia.Driver, log func(line string)) *Node {
	n := &Node{
		settings: settings,
		limits:   limitsFor(settings.Timeout, slurm),
		slurm:    slurm,
		driver:   driver,
		log:      log,
		root:     root,
		dir:      rundir.Under(root),
		access:   unix.Access,
		write:    rundir.Write,
		remove:   rundir.Remove,
	}
	n.daemons = &mps.Keeper{Dir: n.dir, IsLive: n.isLive, StopLimit: n.limits.ofDaemonStop(), NvidiaPath: settings.NvidiaPath, Log: log}
	return n
}
