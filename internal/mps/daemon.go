// Package mps starts, finds and stops NVIDIA's MPS control daemons. A daemon runs as the
// job's user, in a directory that the user can write. So root believes only its own record of
// the daemon, and does whatever it does in that directory as the user.
package mps

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

const (
	// PipesVar tells a CUDA program where its daemon is.
	PipesVar = "CUDA_MPS_PIPE_DIRECTORY"
	// directoryPrefix is also in spank/step.c. Containers pass /dev/shm on, but not /run or /tmp.
	directoryPrefix = "/dev/shm/gpu_cmode."
	directoryFormat = directoryPrefix + "%d.%016x" // the job, and a random number
)

// User is whose daemon it is.
type User struct {
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Groups []uint32 `json:"groups"`
}

// Daemon is root's record of a daemon. Later versions must be able to read it.
type Daemon struct {
	Version        int         `json:"version"`
	StepDir        string      `json:"dir"`    // the directory of the step that has this copy of the record
	Directory      string      `json:"folder"` // root's, with two directories of the user's in it
	Inode          [2]uint64   `json:"inode"`  // of Directory, with its device; 0 while Directory is empty
	GPUs           nvidia.GPUs `json:"gpus"`
	NoDeviceCgroup bool        `json:"unfenced"`
	User
	PID int `json:"pid"` // also its session's; 0 until it is about to start

	// Closed says that no step may join the daemon: it has not answered yet, or it is being stopped.
	Closed bool `json:"starting,omitempty"`
	// Named says that the job's link, /dev/shm/gpu_cmode.JOB, leads to this daemon, or is to once it has started.
	Named   bool     `json:"named,omitempty"`
	Cgroups []Cgroup `json:"cgroups,omitempty"`
	Logs    string   `json:"logs,omitempty"` // the LogsVar of the step that started it
}

// New describes a daemon that has not started.
func New(dir string, job uint32, gpus []nvidia.GPU, noDeviceCgroup bool) Daemon {
	// Seeded by the kernel, so nobody can take the name first. crypto/rand would slow every srun's start.
	path := fmt.Sprintf(directoryFormat, job, rand.Uint64())
	return Daemon{Version: rundir.Version, StepDir: dir, Directory: path, GPUs: gpus, NoDeviceCgroup: noDeviceCgroup}
}

// Job returns the id of the job that it belongs to.
func (d Daemon) Job() (job uint32) {
	_, _ = fmt.Sscanf(d.Directory, directoryPrefix+"%d.", &job) // Valid has seen to that
	return job
}

// Devices returns the numbers of its GPUs, in ascending order.
func (d Daemon) Devices() (devices []int) {
	for _, gpu := range d.GPUs {
		devices = append(devices, gpu.Device)
	}
	slices.Sort(devices)
	return devices
}

func (d Daemon) has(device int) bool { return slices.Contains(d.Devices(), device) }

func (d Daemon) hasAny(devices []int) bool { return slices.ContainsFunc(devices, d.has) }

// HasAll reports whether it has each of these GPUs.
func (d Daemon) HasAll(devices []int) bool {
	return !slices.ContainsFunc(devices, func(device int) bool { return !d.has(device) })
}

// isSame reports whether two records are copies for one daemon.
func (d Daemon) isSame(other Daemon) bool { return d.Directory == other.Directory }

// step returns the name of the directory that has this copy.
func (d Daemon) step() string { return filepath.Base(d.StepDir) }

// Pipes returns the directory of its sockets.
func (d Daemon) Pipes() string { return d.Directory + "/" + pipesName }

// IsOurs reports whether a value of PipesVar is from this plugin, and not a user's own.
func IsOurs(pipes string) bool { return strings.HasPrefix(pipes, directoryPrefix) }
