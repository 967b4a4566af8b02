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

	"gpu_cmode/internal/slurmcmd"
)

// findProgram finds one of Slurm's programs on PATH, or else as a worker would.
// HealthCheckProgram and Prolog run without a PATH.
func findProgram(name string) (string, error) {
	if path, err := exec.LookPath(name); err == nil {
		return path, nil
	}
	return slurmcmd.Find(runningSlurmd(), name)
}

// ask runs one of Slurm's programs, and returns its standard output.
func ask(name string, args ...string) (string, error) {
	path, err := findProgram(name)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	return slurmcmd.Run(ctx, slices.DeleteFunc(os.Environ(), changesTheAnswer), path, args...)
}

// changesTheAnswer is true for such variables of an administrator's as SQUEUE_PARTITION, which would hide
// jobs, and SLURM_CLUSTERS, which would send the question to another cluster.
func changesTheAnswer(variable string) bool {
	prefixes := []string{"SQUEUE_", "SCONTROL_", "SINFO_", "SLURM_CLUSTERS=", "SLURM_JSON=", "SLURM_YAML="}
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(variable, prefix) })
}

// runningSlurmd returns the path of the slurmd that runs here, or "".
func runningSlurmd() string {
	for _, process := range rootsProcesses("slurmd") {
		if path, err := os.Readlink(process + "/exe"); err == nil {
			return path
		}
	}
	return ""
}

// slurmdPath returns the path of the slurmd that runs here, or else of the one that is installed, or "".
func slurmdPath() string {
	if path := runningSlurmd(); path != "" {
		return path
	}
	path, err := findProgram("slurmd")
	if err == nil {
		path, _ = filepath.EvalSymlinks(path)
	}
	return path
}

// slurmdsConf returns the SLURM_CONF of the slurmd that runs here, or else the slurm.conf under slurmd's prefix, or "".
func slurmdsConf() string {
	for _, process := range rootsProcesses("slurmd") {
		environment, _ := os.ReadFile(process + "/environ")
		for entry := range strings.SplitSeq(string(environment), "\x00") {
			// When a configless slurmd restarts itself, it sets SLURM_CONF to its cached copy.
			// Load finds that copy anyway.
			path, isConf := strings.CutPrefix(entry, "SLURM_CONF=")
			if isConf && filepath.IsAbs(path) && !strings.Contains(path, "/conf-cache/") {
				return path
			}
		}
	}
	path := filepath.Join(slurmdPath(), "../../etc/slurm.conf")
	if _, err := os.Stat(path); err != nil || !filepath.IsAbs(path) {
		return ""
	}
	return path
}

// rootsProcesses returns the directory in /proc of each process of root's that has this name. Other
// users' do not count, since a user can give a program any name.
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
		program, _ := findProgram(name)
		output, _ := ask(name, "-V")
		if match := regexp.MustCompile(` (\d\d\.\d\d\.\d+)`).FindStringSubmatch(output); match != nil {
			return program, match[1]
		}
	}
	return "", ""
}

// askGres returns the controller's word on a node's GRES, as in "gpu:a100:4,shard:8".
func askGres(node string) (gres string, ok bool) {
	output, _ := ask("scontrol", "show", "node", node)
	match := regexp.MustCompile(`\sGres=(\S*)`).FindStringSubmatch(output)
	if match == nil {
		return "", false
	}
	return match[1], true
}

func slurmdRuns() bool { return rootsProcesses("slurmd") != nil }

// slurmdLacksPlugin reports whether a slurmd runs here that is known not to have loaded the plugin.
func (s *site) slurmdLacksPlugin() bool {
	var maps []string
	for _, process := range rootsProcesses("slurmd") {
		its, _ := os.ReadFile(process + "/maps")
		maps = append(maps, string(its))
	}
	return lackPlugin(maps, s.isOurFile)
}

// lackPlugin judges the memory maps of all processes named slurmd together. The daemon is not the
// only one: "slurmd -V" has that name too, as has a child that is about to run another program.
func lackPlugin(maps []string, isOurFile func(path string) bool) bool {
	words := strings.Fields(strings.Join(maps, "\n"))
	return len(words) > 0 && !slices.ContainsFunc(words, isOurFile)
}
