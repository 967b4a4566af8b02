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
	"syscall"
	"time"

	"gpu_cmode/internal/timed"
)

// findProgram finds one of Slurm's. HealthCheckProgram and Prolog run without a PATH.
func findProgram(name string) (string, error) {
	folders := []string{"", "/usr/sbin", "/usr/bin", "/usr/local/sbin", "/usr/local/bin"}
	if prefix := runningPrefix(); prefix != "" {
		folders = append(folders, prefix+"/bin", prefix+"/sbin")
	}
	for _, folder := range folders {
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
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	text, err := timed.Start(cmd.CombinedOutput).Wait(ctx) // if a site's wrapper is killed, its child still has the pipe
	return program, string(text), err
}

// runningPrefix returns the --prefix of the slurmd that runs here, or "".
func runningPrefix() string {
	for _, process := range rootsProcesses("slurmd") {
		if slurmd, err := os.Readlink(process + "/exe"); err == nil {
			return filepath.Join(slurmd, "../..")
		}
	}
	return ""
}

// slurmdsConf returns the SLURM_CONF of the slurmd that runs here, or else the slurm.conf under slurmd's prefix, or "".
func slurmdsConf() string {
	for _, process := range rootsProcesses("slurmd") {
		environment, _ := os.ReadFile(process + "/environ")
		for entry := range strings.SplitSeq(string(environment), "\x00") {
			// A configless slurmd names its own copy so, when it starts again. That copy is in a usual place too.
			if path, ok := strings.CutPrefix(entry, "SLURM_CONF="); ok && filepath.IsAbs(path) && !strings.Contains(path, "/conf-cache/") {
				return path
			}
		}
	}
	prefix := runningPrefix()
	if slurmd, err := findProgram("slurmd"); prefix == "" && err == nil {
		slurmd, _ = filepath.EvalSymlinks(slurmd)
		prefix = filepath.Join(slurmd, "../..")
	}
	if _, err := os.Stat(prefix + "/etc/slurm.conf"); err != nil || !filepath.IsAbs(prefix) {
		return ""
	}
	return prefix + "/etc/slurm.conf"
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
