package main

import (
	"errors"
	"os"
	"strings"

	"gpu_cmode/internal/inventory"
)

// checkOutsideJob returns an error inside a job that cannot see all of the node's GPUs. It goes by
// the cgroup, since a site's prolog has a job's variables too.
func checkOutsideJob(command string) error {
	cgroups, _ := os.ReadFile("/proc/self/cgroup")
	if !strings.Contains(string(cgroups), "/step_") {
		return nil
	}
	files := inventory.ListFiles("")
	if files.Access(inventory.Probe("", files.Paths())).IsRestricted() {
		return errors.New(command + " is running inside a job, which hides the GPUs that are not its own: " +
			"run it as root on the node, outside any job")
	}
	warn("%s is running inside a job: run it as root on the node, outside any job", command)
	return nil
}
