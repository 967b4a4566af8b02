package main

import (
	"errors"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/nvidia"
)

// checkOutsideJob returns an error inside a job that cannot see all of the node's GPUs. It goes by
// the cgroup, since a site's prolog has a job's variables too.
func checkOutsideJob(command string) error {
	cgroups, _ := os.ReadFile("/proc/self/cgroup")
	if !strings.Contains(string(cgroups), "/step_") {
		return nil
	}
	files, _ := fence.ListFiles("")
	if slices.ContainsFunc(nvidia.Paths(files.Devices), func(path string) bool { return errors.Is(unix.Access(path, unix.R_OK), unix.EPERM) }) {
		return errors.New(command + " is running inside a job, which hides the GPUs that are not its own: run it as root on the node, outside any job")
	}
	warn("%s is running inside a job: run it as root on the node, outside any job", command)
	return nil
}
