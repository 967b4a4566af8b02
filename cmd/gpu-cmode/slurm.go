package main

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

// findProgram finds one of Slurm's. HealthCheckProgram and Prolog run without a PATH.
func findProgram(name string) (string, error) {
	for _, folder := range []string{"", "/usr/sbin", "/usr/bin", "/usr/local/sbin", "/usr/local/bin", besideSlurmd()} {
		if path, err := exec.LookPath(filepath.Join(folder, name)); err == nil {
			return path, nil
		}
	}
	return "", exec.ErrNotFound
}

// ask runs one of Slurm's programs, and returns its path and all that it printed.
func ask(name string, args ...string) (program, output string, err error) {
	if program, err = findProgram(name); err != nil {
		return "", "", err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	// An administrator's SQUEUE_PARTITION would hide jobs.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "SQUEUE_") })
	cmd.WaitDelay = time.Second
	text, err := cmd.CombinedOutput()
	return program, string(text), err
}

// besideSlurmd returns the directory with the commands of the Slurm that runs here, or "".
func besideSlurmd() string {
	for _, process := range rootsProcesses("slurmd") {
		if slurmd, err := os.Readlink(process + "/exe"); err == nil {
			return filepath.Join(slurmd, "../../bin")
		}
	}
	return ""
}

// rootsProcesses returns the directory in /proc of each process with a name. A user can give any program any name.
func rootsProcesses(name string) (found []string) {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		if its, _ := os.ReadFile(process + "/comm"); string(its) != name+"\n" {
			continue
		}
		if status, _ := os.ReadFile(process + "/status"); bytes.Contains(status, []byte("\nUid:\t0\t")) {
			found = append(found, process)
		}
	}
	return found
}

// installedSlurm returns a program of Slurm's and its version. It avoids srun and sbatch,
// which load the plugin before they answer.
func installedSlurm() (program, version string) {
	for _, name := range []string{"slurmd", "sinfo", "slurmctld"} {
		program, output, _ := ask(name, "-V")
		if match := regexp.MustCompile(` (\d\d\.\d\d\.\d+)`).FindStringSubmatch(output); match != nil {
			return program, match[1]
		}
	}
	return "", ""
}

// askGres returns the controller's word on a node's GRES, as in "gpu:a100:4,shard:8".
func askGres(node string) (gres string, ok bool) {
	_, output, _ := ask("scontrol", "show", "node", node)
	match := regexp.MustCompile(`\sGres=(\S*)`).FindStringSubmatch(output)
	if match == nil {
		return "", false
	}
	return match[1], true
}

// findSlurmd reports whether slurmd runs here, and whether it is known to lack the plugin.
func findSlurmd() (running, lacksPlugin bool) {
	var maps []string
	for _, process := range rootsProcesses("slurmd") {
		its, _ := os.ReadFile(process + "/maps")
		maps = append(maps, string(its))
	}
	return len(maps) > 0, lackPlugin(maps)
}

// lackPlugin judges the memory maps of all processes named slurmd together. The daemon is not the
// only one: "slurmd -V" has that name too, as has a child that is about to run another program.
func lackPlugin(maps []string) bool {
	all := strings.Join(maps, "")
	return all != "" && !strings.Contains(all, "gpu_cmode")
}
