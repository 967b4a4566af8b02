package main

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gpu_cmode/internal/slurmconf"
)

// isOurs reports whether a line of plugstack.conf loads this plugin.
func (s *site) isOurs(plugin slurmconf.Plugin) bool {
	return s.isOurFile(strings.TrimSuffix(plugin.Path, "\r"))
}

// isOurFile asks a file whose name is only like ours for its plugin's name. gpu_cmode-23.11.so may
// be this plugin, and gpu_cmode_audit.so another.
func (s *site) isOurFile(path string) bool {
	if name := filepath.Base(path); name == "gpu_cmode.so" || !strings.Contains(name, "gpu_cmode") {
		return name == "gpu_cmode.so"
	}
	if !filepath.IsAbs(path) {
		program, _ := installedSlurm()
		path, _ = s.findPluginFile(path, program)
	}
	name, _, _ := readSymbol(path, "plugin_name")
	return string(name) == "gpu_cmode\x00"
}

// findPluginFile looks where Slurm would. It returns the path unchanged if no directory has the file.
func (s *site) findPluginFile(path, program string) (found string, pluginDirs []string) {
	pluginDirs = s.pluginDirs(program)
	loaders, _ := filepath.Glob("/usr/lib/*-linux-gnu")
	for _, dir := range slices.Concat(pluginDirs, loaders, []string{"/usr/lib64", "/usr/lib"}) {
		if _, err := os.Stat(filepath.Join(dir, path)); !filepath.IsAbs(path) && err == nil {
			return filepath.Join(dir, path), pluginDirs
		}
	}
	return path, pluginDirs
}

// checkPluginFile finds the plugin as Slurm would, and sees that it was built for this
// Slurm version. It returns an error if it cannot tell.
func (c *checker) checkPluginFile(plugin slurmconf.Plugin) (unsure error) {
	if strings.HasSuffix(plugin.Path, "\r") {
		c.siteFault("%s: Slurm takes the CR at the line's end for part of the plugin's name: "+
			"save the file with Unix line ends", plugin.Where())
		return nil
	}
	program, version := installedSlurm()
	c.node.Version = version
	running := version[:min(len(version), len("YY.MM"))]
	path, dirs := c.findPluginFile(plugin.Path, program)
	c.checkUsersCanRead(path)
	switch built, err := builtFor(path); {
	case !filepath.IsAbs(path) && dirs == nil:
		const advice = "put Slurm's programs on PATH"
		return fmt.Errorf("%s: cannot tell where Slurm looks for %s: %s", plugin.Where(), path, advice)
	case !filepath.IsAbs(path):
		c.siteFault("%s: %s is not in Slurm's PluginDir (%s): install it there, or give its full path",
			plugin.Where(), path, strings.Join(dirs, ":"))
	case err != nil:
		c.siteFault("%s: cannot load the plugin: %w: install it, or correct the path", plugin.Where(), err)
	case running == "":
		return fmt.Errorf("the plugin is for Slurm %s, but there is no slurmd or sinfo to compare with: "+
			"put Slurm's programs on PATH", built)
	case built != running:
		c.fault("%s was built for Slurm %s, but this is Slurm %s: build it again", path, built, running)
	}
	return nil
}

// pluginDirs returns PluginDir. Its default is built into Slurm, so that is looked for
// under the prefix of one of Slurm's programs.
func (s *site) pluginDirs(program string) []string {
	if s.conf != nil && s.conf.Get("plugindir") != "" {
		return strings.Split(s.conf.Get("plugindir"), ":")
	}
	prefix := "/usr"
	if program != "" {
		prefix = filepath.Dir(filepath.Dir(program))
	}
	var dirs []string
	for _, pattern := range []string{"lib*/slurm*", "lib/*/slurm*"} {
		own, _ := filepath.Glob(filepath.Join(prefix, pattern, "auth_*.so"))
		if len(own) > 0 {
			dirs = append(dirs, filepath.Dir(own[0]))
		}
	}
	return dirs
}

// builtFor reads the YY.MM that Slurm itself compares.
func builtFor(path string) (string, error) {
	if _, err := os.Stat(path); err != nil {
		return "", err
	}
	value, order, ok := readSymbol(path, "plugin_version")
	if !ok || len(value) != 4 {
		return "", errors.New(path + " is not a Slurm plugin")
	}
	number := order.Uint32(value)
	return fmt.Sprintf("%d.%02d", number>>16&0xff, number>>8&0xff), nil
}

// readSymbol returns the value of a library's constant, without loading the library.
func readSymbol(path, name string) (value []byte, order binary.ByteOrder, ok bool) {
	file, err := elf.Open(path)
	if err != nil {
		return nil, nil, false
	}
	defer func() { _ = file.Close() }()
	symbols, _ := file.DynamicSymbols()
	for _, symbol := range symbols {
		if symbol.Name != name || int(symbol.Section) >= len(file.Sections) {
			continue
		}
		section := file.Sections[symbol.Section]
		data, err := section.Data()
		at, size := symbol.Value-section.Addr, uint64(len(data))
		if err == nil && at <= size && symbol.Size <= size-at {
			return data[at : at+symbol.Size], file.ByteOrder, true
		}
	}
	return nil, nil, false
}
