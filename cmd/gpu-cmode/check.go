package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/internal/syslog"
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

// siteFault is a fault that the shared configuration can cause, and so on every node at once.
type siteFault struct{ error }

func (c *checker) siteFault(format string, args ...any) {
	c.faults = append(c.faults, siteFault{fmt.Errorf(format, args...)})
}

func warn(format string, args ...any) { complain("warning: " + fmt.Sprintf(format, args...)) }

func check(o options) []error {
	failures, warnings := verdict(findFaults(o), o.nodeOnly)
	for _, warning := range warnings {
		warn("%v", warning)
	}
	// In a script or a health check, silence is the answer.
	if _, err := unix.IoctlGetTermios(unix.Stdout, unix.TCGETS); err == nil && failures == nil {
		fmt.Println("check has passed")
	}
	return failures
}

// verdict says which faults fail the check. A health check must not drain every node for one typo.
func verdict(faults []error, nodeOnly bool) (failures, warnings []error) {
	for _, fault := range faults {
		if nodeOnly && errors.As(fault, &siteFault{}) {
			warnings = append(warnings, fault)
		} else {
			failures = append(failures, fault)
		}
	}
	return failures, warnings
}

// healthTimeout keeps a timeout= that is too short from making a healthy driver look hung.
const healthTimeout = 30 * time.Second

func findFaults(o options) []error {
	if err := dropLoaderVariables(); err != nil {
		return []error{err}
	}
	if err := checkOutsideJob(o.command); err != nil {
		return []error{siteFault{err}} // and no fault of the node
	}
	site, err := findSite(o.plugstack)
	if site.path == "" && errors.Is(err, slurmconf.ErrNoConf) {
		return checkWithoutFiles(err, o)
	} else if err != nil {
		return []error{siteFault{err}}
	}
	c := &checker{site: site}
	settings := c.checkStack()
	if o.nodeOnly {
		if c.faults != nil {
			warn("the node is not checked, since plugstack.conf says how it should be")
			return c.faults
		}
		settings.Timeout = max(settings.Timeout, healthTimeout)
	}
	if unsure := c.checkPluginFile(c.ours[0]); unsure != nil {
		warn("%v", unsure)
	}
	if c.conf == nil {
		warn("Slurm's other settings are not checked: %v", c.confErr)
	}
	if !o.configOnly {
		c.checkNode(settings)
	}
	if c.faults == nil && !o.nodeOnly && !c.isCopy {
		c.checkSrunStarts()
	}
	return c.faults
}

// checkSrunStarts finds another plugin that cannot load. srun --help loads them all, and a node may lack srun.
func (c *checker) checkSrunStarts() {
	var exit *exec.ExitError
	if _, err := ask("srun", "--help"); errors.As(err, &exit) && exit.Exited() {
		c.siteFault("srun --help exits with status %d, so every srun fails: "+
			"run it to see why, and correct the required line of %s that cannot load", exit.ExitCode(), c.path)
	}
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

// checkWithoutFiles is for a host on which slurm.conf cannot be found.
func checkWithoutFiles(noFiles error, o options) []error {
	unchecked := fmt.Errorf("the node is not checked: %w", noFiles)
	if o.nodeOnly {
		_ = syslog.Send("", unchecked.Error()) // Slurm drops a health check's output
		return []error{siteFault{unchecked}}
	}
	if slurmdRuns() {
		warn("%v", unchecked)
	}
	return checkThroughSrun(noFiles)
}

// checkThroughSrun is for a configless submit host, which has no files to read. srun
// fetches them, and a working plugin then refuses this mode before any job exists.
func checkThroughSrun(noFiles error) []error {
	_, err := ask("srun", "--test-only", "--gpu_cmode=check", "true")
	var exit *exec.ExitError
	if !errors.As(err, &exit) {
		return []error{siteFault{noFiles}}
	}
	words := strings.TrimSpace(string(exit.Stderr))
	if strings.Contains(words, `gpu_cmode: unknown mode "check"`) {
		return nil
	}
	return []error{siteFault{fmt.Errorf("%w; and srun --gpu_cmode says %.300q", noFiles, words)}}
}

// checkStack judges a plugstack.conf that lists the plugin, and returns this host's settings.
func (c *checker) checkStack() config.Settings {
	settings, err := c.settings()
	if err != nil {
		c.siteFault("%w", err)
	}
	for _, file := range c.stack.Files {
		if file != c.path || !c.isCopy {
			c.checkUsersCanRead(file)
		}
	}
	c.checkReachesConfiglessNodes()
	for _, ignored := range c.stack.Ignored {
		if !c.ours[0].Cut || !strings.HasPrefix(ignored, c.ours[0].Where()+": ") {
			warn("%s", ignored)
		}
	}
	if c.ours[0].Cut {
		c.siteFault("%s: Slurm cuts the plugin's arguments after %d bytes: "+
			"shorten the line, for example with ranges of nodes", c.ours[0].Where(), slurmconf.MaxLine)
	}
	c.warnOfNames(c.ours[0].Args)
	isSameLine := func(a, b slurmconf.Plugin) bool {
		return followLinks(a.File) == followLinks(b.File) && a.Line == b.Line
	}
	if len(c.ours) > 1 && isSameLine(c.ours[0], c.ours[1]) {
		c.siteFault("the plugin is listed twice, since %s is included twice: include it once", c.ours[0].File)
	} else if len(c.ours) > 1 {
		c.siteFault("the plugin is listed twice, at %s and %s: keep one", c.ours[0].Where(), c.ours[1].Where())
	}
	if !c.ours[0].Required {
		warn("%s: under optional, a node that lacks the plugin's file ignores requests in silence, "+
			"and drain=yes has no effect: use required", c.ours[0].Where())
	}
	c.checkNoLua()
	return settings
}

// checkUsersCanRead is for a file that every user's srun opens. It is enough if the file's group may read it.
func (c *checker) checkUsersCanRead(path string) {
	if info, err := os.Stat(path); err == nil && info.Mode().Perm()&0o044 == 0 {
		c.siteFault("users cannot read %s, so their srun and sbatch fail: chmod 644 it", path)
	}
}

func (s *site) warnOfNames(args []string) {
	if s.conf == nil {
		return
	}
	settings, _ := config.Parse(args) // the callers report a bad argument
	for _, warning := range settings.UnknownNames(s.conf) {
		warn("%s", warning)
	}
}

// checkNoLua never advises to take the only script off a line: lua.so fails without one, and then every srun fails.
func (c *checker) checkNoLua() {
	isLuaPlugin := func(path string) bool { return filepath.Base(path) == "gpu_cmode.lua" }
	for _, plugin := range c.stack.Plugins {
		for _, arg := range plugin.Args {
			scripts := slurmconf.Glob(strings.TrimSuffix(arg, "\r"))
			i := slices.IndexFunc(scripts, isLuaPlugin)
			if i < 0 {
				continue
			}
			advice := fmt.Sprintf("delete line %d of %s", plugin.Line, plugin.File)
			if len(scripts) > 1 {
				advice = fmt.Sprintf("move %s out of that directory", scripts[i])
			}
			c.siteFault("%s also loads the Lua plugin, which would undo this one's modes: %s", plugin.Where(), advice)
		}
	}
}
