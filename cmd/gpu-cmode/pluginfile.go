package main

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gpu_cmode/internal/slurmconf"
)

// checkPluginFile finds the plugin as Slurm would, and compares their releases. It returns
// an error if it cannot tell.
func (c *checker) checkPluginFile(plugin slurmconf.Plugin) (unsure error) {
	if strings.HasSuffix(plugin.Path, "\r") {
		c.siteFault("%s: Slurm takes the CR at the line's end for part of the plugin's name: save the file with Unix line ends", plugin.Where())
		return nil
	}
	program, version := installedSlurm()
	c.node.Version = version
	running := version[:min(len(version), len("YY.MM"))]
	path, dirs := plugin.Path, c.pluginDirs(program)
	loaders, _ := filepath.Glob("/usr/lib/*-linux-gnu")
	for _, dir := range slices.Concat(dirs, loaders, []string{"/usr/lib64", "/usr/lib"}) {
		if _, err := os.Stat(filepath.Join(dir, path)); !filepath.IsAbs(path) && err == nil {
			path = filepath.Join(dir, path)
		}
	}
	c.checkUsersCanRead(path)
	switch built, err := builtFor(path); {
	case !filepath.IsAbs(path) && dirs == nil:
		return fmt.Errorf("%s: cannot tell where Slurm looks for %s: put Slurm's programs on PATH", plugin.Where(), path)
	case !filepath.IsAbs(path):
		c.siteFault("%s: %s is not in Slurm's PluginDir (%s): install it there, or give its full path", plugin.Where(), path, strings.Join(dirs, ":"))
	case err != nil:
		c.siteFault("%s: cannot load the plugin: %w: install it, or correct the path", plugin.Where(), err)
	case running == "":
		return fmt.Errorf("the plugin is for Slurm %s, but there is no slurmd or sinfo to compare with: put Slurm's programs on PATH", built)
	case built != running:
		c.fault("%s was built for Slurm %s, but this is Slurm %s: build it again", path, built, running)
	}
	return nil
}

// pluginDirs returns PluginDir. Its default is built into Slurm, so that is looked for
// under the prefix of one of Slurm's programs.
func (c *checker) pluginDirs(program string) []string {
	if c.conf != nil && c.conf.Get("plugindir") != "" {
		return strings.Split(c.conf.Get("plugindir"), ":")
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

// builtFor reads the YY.MM that Slurm itself compares, without loading the plugin.
func builtFor(path string) (string, error) {
	if _, err := os.Stat(path); err != nil {
		return "", err
	}
	errForeign := errors.New(path + " is not a Slurm plugin")
	file, err := elf.Open(path)
	if err != nil {
		return "", errForeign
	}
	defer func() { _ = file.Close() }()
	symbols, _ := file.DynamicSymbols()
	for _, symbol := range symbols {
		if symbol.Name != "plugin_version" || int(symbol.Section) >= len(file.Sections) {
			continue
		}
		section := file.Sections[symbol.Section]
		data, err := section.Data()
		if at := symbol.Value - section.Addr; err == nil && len(data) >= 4 && at <= uint64(len(data)-4) {
			number := file.ByteOrder.Uint32(data[at:])
			return fmt.Sprintf("%d.%02d", number>>16&0xff, number>>8&0xff), nil
		}
	}
	return "", errForeign
}
