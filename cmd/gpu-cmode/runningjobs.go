package main

import (
	"os"
	"strconv"
	"strings"
)

// runningJobs returns the jobs that may be using the node's GPUs.
func runningJobs(node string) []uint32 {
	var titles []string
	for _, process := range rootsProcesses("slurmstepd") {
		title, _ := os.ReadFile(process + "/cmdline")
		titles = append(titles, string(title))
	}
	if !slurmdRuns() && titles == nil {
		return nil // no job runs here. At boot, the controller may still list jobs that died with the node.
	}
	// Only the controller knows of a job that has no step here just now.
	queue, err := ask("squeue", "--noheader", "--all", "--local", "--nodelist="+node, "--states=R,S,ST", "--format=%A")
	if err != nil {
		warn("squeue has failed, so only the jobs that have a step here now keep their modes")
		queue = ""
		for _, title := range titles {
			queue += jobInTitle(title) + "\n"
		}
	}
	return jobsIn(queue, os.Getenv("SLURM_SCRIPT_CONTEXT"), os.Getenv("SLURM_JOB_ID"))
}

// jobInTitle reads "slurmstepd: [4211.batch]".
func jobInTitle(title string) string {
	_, step, _ := strings.Cut(title, "slurmstepd: [")
	job, _, _ := strings.Cut(step, ".")
	return job
}

// jobsIn reads a number from each line. If a site's prolog or epilog has called
// us, that script's own job does not count.
func jobsIn(queue, script, scriptsJob string) (jobs []uint32) {
	for line := range strings.Lines(queue) {
		line = strings.TrimSpace(line)
		if line == scriptsJob && (script == "prolog_slurmd" || script == "epilog_slurmd") {
			continue
		}
		if job, err := strconv.ParseUint(line, 10, 32); err == nil {
			jobs = append(jobs, uint32(job))
		}
	}
	return jobs
}
