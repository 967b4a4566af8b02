package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/nvml"
)

// checker gathers the faults, for which jobs would fail. Warnings are only printed.
type checker struct {
	*site
	faults []error
}

func (c *checker) fault(format string, args ...any) {
	c.faults = append(c.faults, fmt.Errorf(format, args...))
}

func warn(format string, args ...any) { complain("warning: " + fmt.Sprintf(format, args...)) }

func check(o options) []error {
	site, err := findSite(o.plugstack)
	if err != nil {
		return []error{err}
	}
	c := &checker{site: site}
	settings, err := c.settings()
	if err != nil {
		c.fault("%w", err)
	}
	c.checkStack(settings)
	c.checkPluginFile()
	if c.slurm == nil {
		warn("Slurm's other settings are not checked: %v", c.slurmErr)
	}
	c.checkNode(settings)
	return c.faults
}

func (c *checker) checkStack(settings cmode.Settings) {
	for _, ignored := range c.stack.Ignored {
		warn("%s", ignored)
	}
	if len(c.ours) > 1 {
		c.fault("the plugin is listed twice, at %s and %s: keep one", c.ours[0].Where, c.ours[1].Where)
	}
	if settings.Drain && !c.ours[0].Required {
		warn("%s: drain=yes has no effect under optional: use required", c.ours[0].Where)
	}
	for _, plugin := range c.stack.Plugins {
		for _, arg := range plugin.Args {
			scripts := slurmconf.Glob(arg)
			if i := slices.IndexFunc(scripts, func(path string) bool { return filepath.Base(path) == "gpu_cmode.lua" }); i >= 0 {
				c.fault("%s also loads the Lua plugin, which would undo this one's modes: remove %s", plugin.Where, scripts[i])
			}
		}
	}
}

func (c *checker) checkNode(settings cmode.Settings) {
	driver := &nvml.Driver{}
	node := newNode(settings, driver)
	if err := node.CheckState(); err != nil {
		c.fault("%w", err)
		return
	}
	gpus, err := node.Status()
	devices, _ := node.Devices() // after the driver's start, which may create them
	listed := c.checkGres(devices)
	if errors.Is(err, nvml.ErrNoDriver) && len(devices) == 0 && len(listed) == 0 {
		return // a submit host, or a node without GPUs
	}
	if err != nil {
		c.fault("%w; repair the driver until nvidia-smi works", err)
	}
	c.faults = append(c.faults, faultsOf(node, gpus, nil)...)
	warnOfPersistence(driver, gpus, settings.Timeout)

	if c.slurm == nil {
		return
	}
	if fenced, err := c.slurm.ConstrainsDevices(); err != nil {
		warn("%v", err)
	} else if !fenced {
		warn("ConstrainDevices is off, so only Slurm's list says which GPUs are a job's: set TaskPlugin=task/cgroup, and ConstrainDevices=yes in cgroup.conf")
	}
	if c.slurm.Lists("prologflags", "RunInJob") {
		warn("under PrologFlags=RunInJob there is no job-wide mode, and no epilog mends what a killed step left: run gpu-cmode reset regularly")
	}
}

// checkGres returns the NVIDIA device files that gres.conf gives this node.
func (c *checker) checkGres(devices []string) (listed []string) {
	if c.slurm == nil {
		return nil
	}
	host, _ := os.Hostname()
	node := cmp.Or(os.Getenv("SLURMD_NODENAME"), c.slurm.NodeOf(host))
	if node == "" {
		if len(devices) > 0 {
			warn("gres.conf is not checked, since slurm.conf has no node on host %s: set SLURMD_NODENAME if it is one", host)
		}
		return nil
	}
	files, detects, err := c.slurm.GPUFiles(node)
	if err != nil {
		c.fault("cannot read gres.conf: %w", err)
		return nil
	}
	missing := slices.DeleteFunc(slices.Clone(devices), func(path string) bool { return slices.Contains(files, path) })
	if len(missing) > 0 && !detects {
		c.fault("gres.conf leaves out %s on %s: list every GPU with File=", strings.Join(missing, ", "), node)
	}
	if !c.slurm.HasGres(node, "gpu") {
		return nil // the lines are meant for other nodes
	}
	return slices.DeleteFunc(files, func(path string) bool { return !strings.HasPrefix(path, "/dev/nvidia") })
}

func warnOfPersistence(driver *nvml.Driver, gpus []cmode.Status, timeout time.Duration) {
	answer := make(chan []string, 1)
	go func() {
		var off []string
		for _, gpu := range gpus {
			if gpu.Mode == "" {
				continue
			}
			if on, err := driver.Persistent(gpu.UUID); err == nil && !on {
				off = append(off, gpu.Path)
			}
		}
		answer <- off
	}()
	select {
	case off := <-answer:
		if len(off) > 0 {
			warn("persistence mode is off on %s, so the driver may forget an idle GPU's mode: run nvidia-persistenced", strings.Join(off, ", "))
		}
	case <-time.After(timeout):
		warn("the driver did not say in time whether persistence mode is on")
	}
}
