package main

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

// checkPluginFile finds the plugin as Slurm would, and compares their releases.
func (c *checker) checkPluginFile() {
	plugin := c.ours[0]
	if strings.HasSuffix(plugin.Path, "\r") {
		c.fault("%s: Slurm takes the CR at the line's end for part of the plugin's name: save the file with Unix line ends", plugin.Where)
		return
	}
	program, running := installedSlurm()
	path, dirs := plugin.Path, c.pluginDirs(program)
	for _, dir := range dirs {
		if _, err := os.Stat(filepath.Join(dir, path)); !filepath.IsAbs(path) && err == nil {
			path = filepath.Join(dir, path)
		}
	}
	if !filepath.IsAbs(path) {
		c.fault("%s: %s is not in Slurm's PluginDir (%s): install it there, or give its full path", plugin.Where, path, strings.Join(dirs, ":"))
		return
	}
	switch built, err := builtFor(path); {
	case err != nil:
		c.fault("%s: cannot load the plugin: %w: install it, or correct the path", plugin.Where, err)
	case running == "":
		warn("the plugin is for Slurm %s, but neither slurmd nor sinfo is on PATH to compare with", built)
	case built != running:
		c.fault("%s was built for Slurm %s, but this is Slurm %s: build it again", path, built, running)
	}
}

// pluginDirs returns PluginDir. Its default is built into Slurm, so that is looked for
// under the prefix of one of Slurm's programs.
func (c *checker) pluginDirs(program string) []string {
	if c.slurm != nil && c.slurm.Get("plugindir") != "" {
		return strings.Split(c.slurm.Get("plugindir"), ":")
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

// installedSlurm returns a program of Slurm's and its YY.MM. It avoids srun and sbatch,
// which load the plugin before they answer.
func installedSlurm() (program, release string) {
	// HealthCheckProgram runs without a PATH.
	for _, name := range []string{"slurmd", "sinfo", "/usr/sbin/slurmd", "/usr/bin/sinfo", "/usr/local/sbin/slurmd"} {
		path, err := exec.LookPath(name)
		if err != nil {
			continue
		}
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		cmd := exec.CommandContext(ctx, path, "-V")
		cmd.WaitDelay = time.Second
		output, _ := cmd.Output()
		cancel()
		if match := regexp.MustCompile(` (\d\d\.\d\d)\.`).FindSubmatch(output); match != nil {
			return path, string(match[1])
		}
	}
	return "", ""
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
