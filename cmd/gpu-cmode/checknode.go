package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmcmd"
	"gpu_cmode/internal/timed"
	"gpu_cmode/internal/trusted"
)

func (c *checker) checkNode(settings config.Settings) {
	if settings.AllowsNoMode() {
		return // nothing on this node can make a job fail through the plugin
	}
	if c.conf != nil && !c.node.Listed {
		if !slurmdRuns() {
			if len(inventory.ListFiles("").Devices) > 0 {
				warn("the GPUs are not checked, since slurm.conf has no node %s and slurmd is not running: "+
					"set SLURMD_NODENAME if this is a node", c.name)
			}
			return
		}
		c.askAboutDynamicNode()
		if !c.node.Listed {
			warn("Slurm does not say which GPUs node %s has: set SLURMD_NODENAME if it has another name", c.name)
		}
	}
	h := c.open(settings)
	h.findCards()
	if err := h.CheckState(); err != nil {
		c.fault("%w", err)
		return
	}
	if !c.checkGPUs(h, settings) {
		return
	}
	if _, err := trusted.Directories(settings.NvidiaPath); err != nil {
		c.siteFault("%w", err)
	} else if _, err := settings.Request("mps"); err == nil {
		if err := mps.CheckPrograms(settings.NvidiaPath); err != nil {
			c.siteFault("allow= lists mps, but: %w", err)
		}
	}
	// A partition's default needs the prolog.
	noProlog := warn
	if len(settings.Partitions) > 0 {
		noProlog = c.siteFault
	}
	if c.slurmdLacksPlugin() {
		noProlog("slurmd started before the plugin was listed, " +
			"so it runs neither the plugin's prolog nor its epilog: restart slurmd")
	}
	if c.conf == nil {
		return
	}
	if c.conf.Lists("prologflags", "RunInJob") {
		noProlog("under PrologFlags=RunInJob Slurm runs neither the plugin's prolog nor its epilog, " +
			"so there is no job-wide mode, and partition_default= reaches only a script's node")
	}
	if !c.node.Constrained && c.faults == nil {
		warn("ConstrainDevices is off, so only Slurm's variables say which GPUs are a job's: " +
			"set TaskPlugin=task/cgroup, and ConstrainDevices=yes in cgroup.conf")
	}
	c.checkCanAskController()
	belowInfo := []string{"quiet", "fatal", "error", "0", "1", "2"}
	if level := c.conf.Get("slurmddebug"); slices.Contains(belowInfo, strings.ToLower(level)) {
		warn("under SlurmdDebug=%s, slurmd's log gets no line about a request or a change; "+
			"they go only to syslog: set SlurmdDebug=info", level)
	}
}

// checkCanAskController is for a node that needs squeue and scontrol to learn a job's GPUs.
func (c *checker) checkCanAskController() {
	slurmd := slurmdPath()
	_, noSqueue := slurmcmd.Find(slurmd, "squeue")
	_, noScontrol := slurmcmd.Find(slurmd, "scontrol")
	missing := cmp.Or(noSqueue, noScontrol)
	switch {
	case missing == nil || c.node.PrologKnowsGPUs():
	case c.node.Contained && !c.node.MayShareGPUs():
		c.siteFault("%w, so no job gets its job-wide mode on this node: install Slurm's client commands", missing)
	case !c.node.Constrained:
		warn("%v, so an srun with a request is refused unless it has --gres: install Slurm's client commands", missing)
	}
}

// checkGPUs returns whether the node has NVIDIA's GPUs and their driver.
func (c *checker) checkGPUs(h host, settings config.Settings) bool {
	gpus, err := h.Status(h.cards)
	if err != nil && !h.needsNoDriver(err) {
		report := c.fault
		if len(settings.NvidiaPath) > 0 && errors.As(err, &trusted.LoadError{}) {
			report = c.siteFault
		}
		report("%w; repair the driver until nvidia-smi works", err)
		return false
	}
	needsRoot := func(err error) bool { return errors.Is(err, os.ErrPermission) }
	faults := slices.DeleteFunc(h.faultsOf(gpus, nil), needsRoot)
	if err := h.checkFiles(); err != nil {
		faults = append(faults, err)
	}
	c.faults = append(c.faults, faults...)
	switch unreadable := c.node.GresConf.Err; {
	case unreadable != nil:
		c.siteFault("cannot read gres.conf: %w", unreadable)
	case len(faults) == 0 && c.node.Listed:
		c.checkRequests(settings, idleNode{h.cards, gpus})
	}
	if err != nil {
		return false
	}
	if os.Geteuid() == 0 {
		c.checkModes(h, gpus)
		warnOfDaemons(gpus)
		c.warnOfStrictShards(gpus)
		c.warnOfPendingReset(gpus)
	} else {
		warn("the GPUs' modes, the claims in /run/gpu_cmode and slurmd are not checked: that part needs root")
	}
	warnOfPersistence(h, gpus, settings.Timeout)
	return len(gpus) > 0
}

// checkModes looks twice, since a step may be changing a mode just now.
func (c *checker) checkModes(h host, first []cmode.Status) {
	if !slices.ContainsFunc(first, wrongMode) {
		return
	}
	time.Sleep(time.Second)
	second, _ := h.Status(h.cards)
	for _, gpu := range second {
		if wrongMode(gpu) && slices.ContainsFunc(first, func(was cmode.Status) bool {
			return was.GPU == gpu.GPU && was.Mode == gpu.Mode && was.Expected == gpu.Expected
		}) {
			c.fault("%s is %s, but should be %s: run gpu-cmode reset", gpu.Path, gpu.Mode, gpu.Expected)
		}
	}
}

func warnOfDaemons(gpus []cmode.Status) {
	for _, gpu := range gpus {
		for _, warning := range gpu.MPS.Warnings() {
			warn("%s: %s", gpu.Path, warning)
		}
	}
}

func warnOfPersistence(h host, gpus []cmode.Status, timeout time.Duration) {
	off, err := timed.Run(timeout, context.DeadlineExceeded, func() (off []string, _ error) {
		for _, gpu := range gpus {
			if gpu.Mode == "" || gpu.Unmanaged {
				continue
			}
			if on, err := h.driver.Persistent(gpu.UUID); err == nil && !on {
				off = append(off, gpu.Path)
			}
		}
		return off, nil
	})
	if err != nil {
		warn("the driver did not say in time whether persistence mode is on")
	} else if len(off) > 0 {
		warn("persistence mode is off on %s, so the driver starts slowly, and may forget an idle GPU's mode: "+
			"run nvidia-persistenced", strings.Join(off, ", "))
	}
}

func (c *checker) warnOfStrictShards(gpus []cmode.Status) {
	isStrict := func(gpu cmode.Status) bool {
		return !gpu.Unmanaged && gpu.Holders == nil && gpu.Mode != "" && gpu.Mode != nvidia.Shared
	}
	if i := slices.IndexFunc(gpus, isStrict); i >= 0 && c.node.Listed && c.node.Count("shard") > 0 {
		warn("%s has shards, but %s is %s, so jobs cannot share it: set node_default=shared:%[1]s, and reset the GPUs",
			c.name, gpus[i].Path, gpus[i].Mode)
	}
}

func (c *checker) warnOfPendingReset(gpus []cmode.Status) {
	isPending := func(gpu cmode.Status) bool { return gpu.Pending }
	if i := slices.IndexFunc(gpus, isPending); i >= 0 && c.node.JobsCanShareGPUs() {
		warn("%s stays %s, since jobs can share it: to make it %s, run gpu-cmode reset when the node is idle",
			gpus[i].Path, gpus[i].Mode, gpus[i].Expected)
	}
}
