package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/slurmconf"
)

// enable adds the plugin's line to plugstack.conf, once it knows that Slurm can load it.
func enable(o options) []error {
	site, err := readSite(o.plugstack)
	_, badArgs := config.Parse(o.args)
	if err := cmp.Or(badArgs, err); err != nil {
		return []error{err}
	}
	if len(site.ours) > 0 {
		return site.confirmListed(o.args)
	}
	site.warnOfNames(o.args)
	if strings.HasPrefix(site.path, "/run/slurm/conf/") {
		return []error{errors.New("this host has only a copy of the configuration: run gpu-cmode enable where slurmctld runs")}
	}
	plugin, err := installedPlugin()
	if err != nil {
		return []error{err}
	}
	words := append([]string{"required", plugin.Path}, o.args...)
	if strings.ContainsAny(strings.Join(words, ""), " \t\r\n#") {
		return []error{errors.New("a line of plugstack.conf cannot hold a space or a # in an argument")}
	}
	line := strings.Join(words, " ")
	if len(line) > slurmconf.MaxLine {
		return []error{fmt.Errorf("a line of plugstack.conf cannot be longer than %d bytes: use ranges of nodes", slurmconf.MaxLine)}
	}
	c := &checker{site: site}
	c.checkNoLua()
	if unsure := c.checkPluginFile(plugin); unsure != nil {
		c.fault("%w", unsure)
	}
	if c.faults != nil {
		return append(c.faults, errors.New(site.path+" is unchanged"))
	}
	if err := appendLine(site.path, line); err != nil {
		return []error{err}
	}
	fmt.Printf("added to %s: %s\n", site.path, line)
	return nil
}

// confirmListed is enable for a file that has the plugin's line already. That line must pass check.
func (s *site) confirmListed(args []string) []error {
	c, listed := &checker{site: s}, s.ours[0]
	c.checkStack()
	if unsure := c.checkPluginFile(listed); unsure != nil {
		warn("%v", unsure)
	}
	if c.faults != nil {
		return c.faults
	}
	// The plugin passes over the CR of a Windows line end.
	if len(args) > 0 && !slices.Equal(args, strings.Fields(strings.Join(listed.Args, " "))) {
		return []error{fmt.Errorf("%s lists the plugin with other arguments: edit that line", listed.Where)}
	}
	fmt.Println(listed.Where, "lists the plugin already")
	return nil
}

// installedPlugin reads the snippet that was installed with this program, for its full path.
func installedPlugin() (slurmconf.Plugin, error) {
	self, _ := os.Executable()
	snippet := filepath.Join(self, "../../share/gpu_cmode/gpu_cmode.conf")
	stack, err := slurmconf.ReadPlugstack(snippet)
	if err != nil || len(stack.Plugins) != 1 {
		return slurmconf.Plugin{}, fmt.Errorf("cannot read the plugin's path from %s: install the package, or run make install", snippet)
	}
	return stack.Plugins[0], nil
}

func appendLine(path, line string) error {
	old, err := os.ReadFile(path)
	isNew := errors.Is(err, fs.ErrNotExist)
	if err != nil && !isNew {
		return err
	}
	if len(old) > 0 && old[len(old)-1] != '\n' {
		line = "\n" + line
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	if isNew {
		err = file.Chmod(0o644) // whatever the umask: every user's srun reads it
	}
	_, writeErr := file.WriteString(line + "\n")
	return cmp.Or(err, writeErr, file.Close())
}
