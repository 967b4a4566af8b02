package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/slurmconf"
)

// checker gathers the faults, for which jobs would fail or get the wrong mode. Warnings
// are only printed.
type checker struct {
	*site
	faults []error
}

func (c *checker) fault(format string, args ...any) {
	c.faults = append(c.faults, fmt.Errorf(format, args...))
}

func warn(format string, args ...any) { complain("warning: " + fmt.Sprintf(format, args...)) }

func check(o options) []error {
	if err := dropLoaderVariables(); err != nil {
		return []error{err}
	}
	site, err := findSite(o.plugstack)
	if site.path == "" && os.Getenv("SLURM_CONF") == "" {
		return checkThroughSrun(err)
	} else if err != nil {
		return []error{err}
	}
	c := &checker{site: site}
	settings, err := c.settings()
	if err != nil {
		c.fault("%w", err)
	}
	c.checkStack(settings)
	if unsure := c.checkPluginFile(c.ours[0]); unsure != nil {
		warn("%v", unsure)
	}
	if c.conf == nil {
		warn("Slurm's other settings are not checked: %v", c.confErr)
	}
	c.checkNode(settings)
	return c.faults
}

// dropLoaderVariables starts the command again without what would let it find a library
// that the plugin's worker, with its empty environment, cannot.
func dropLoaderVariables() error {
	clean := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "LD_") })
	if len(clean) == len(os.Environ()) {
		return nil
	}
	return syscall.Exec("/proc/self/exe", os.Args, clean)
}

// checkThroughSrun is for a configless submit host, which has no files to read. srun
// fetches them, and a working plugin then refuses this mode before any job exists.
func checkThroughSrun(noFiles error) []error {
	program, output := ask("srun", "--test-only", "--gpu_cmode=check", "true")
	switch {
	case program == "":
		return []error{noFiles}
	case strings.Contains(output, `gpu_cmode: unknown mode "check"`):
		return nil
	}
	return []error{fmt.Errorf("%w; and srun --gpu_cmode says %.300q", noFiles, strings.TrimSpace(output))}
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
	c.checkNoLua()
}

func (c *checker) checkNoLua() {
	for _, plugin := range c.stack.Plugins {
		for _, arg := range plugin.Args {
			scripts := slurmconf.Glob(arg)
			if i := slices.IndexFunc(scripts, func(path string) bool { return filepath.Base(path) == "gpu_cmode.lua" }); i >= 0 {
				c.fault("%s also loads the Lua plugin, which would undo this one's modes: remove %s", plugin.Where, scripts[i])
			}
		}
	}
}
