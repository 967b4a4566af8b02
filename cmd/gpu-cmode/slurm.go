package main

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

// ask runs one of Slurm's programs, and returns its path and all that it printed.
func ask(name string, args ...string) (program, output string) {
	// HealthCheckProgram runs without a PATH.
	for _, folder := range []string{"", "/usr/sbin", "/usr/bin", "/usr/local/sbin", "/usr/local/bin"} {
		path, err := exec.LookPath(filepath.Join(folder, name))
		if err != nil {
			continue
		}
		ctx, cancel := context.WithTimeout(context.Background(), 15*time.Second)
		defer cancel()
		cmd := exec.CommandContext(ctx, path, args...)
		cmd.WaitDelay = time.Second
		text, _ := cmd.CombinedOutput() // the callers go by what it says
		return path, string(text)
	}
	return "", ""
}

// installedSlurm returns a program of Slurm's and its version. It avoids srun and sbatch,
// which load the plugin before they answer.
func installedSlurm() (program, version string) {
	for _, name := range []string{"slurmd", "sinfo", "slurmctld"} {
		program, output := ask(name, "-V")
		if match := regexp.MustCompile(` (\d\d\.\d\d\.\d+)`).FindStringSubmatch(output); match != nil {
			return program, match[1]
		}
	}
	return "", ""
}

// askGres returns the controller's word on a node's GRES, as in "gpu:a100:4,shard:8".
func askGres(node string) (gres string, ok bool) {
	_, output := ask("scontrol", "show", "node", node)
	match := regexp.MustCompile(`\sGres=(\S*)`).FindStringSubmatch(output)
	if match == nil {
		return "", false
	}
	return match[1], true
}

// findSlurmd reports whether slurmd runs here, and whether it is known to lack the plugin.
func findSlurmd() (running, lacksPlugin bool) {
	var maps []string
	names, _ := filepath.Glob("/proc/[0-9]*/comm")
	for _, path := range names {
		name, _ := os.ReadFile(path)
		status, _ := os.ReadFile(filepath.Dir(path) + "/status")
		// A user can give any program that name.
		if string(name) == "slurmd\n" && bytes.Contains(status, []byte("\nUid:\t0\t")) {
			its, _ := os.ReadFile(filepath.Dir(path) + "/maps")
			maps = append(maps, string(its))
		}
	}
	return len(maps) > 0, lackPlugin(maps)
}

// lackPlugin judges the memory maps of all processes named slurmd together. The daemon is not the
// only one: "slurmd -V" has that name too, as has a child that is about to run another program.
func lackPlugin(maps []string) bool {
	all := strings.Join(maps, "")
	return all != "" && !strings.Contains(all, "gpu_cmode")
}
