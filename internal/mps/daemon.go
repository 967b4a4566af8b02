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
	// folderPrefix is also in spank/step.c. Containers pass /dev/shm on, but not /run or /tmp.
	folderPrefix = "/dev/shm/gpu_cmode."
	folderFormat = folderPrefix + "%d.%016x" // the job, and a random number
)

// User is whose daemon it is.
type User struct {
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Groups []uint32 `json:"groups"`
}

// Daemon is root's record of a daemon. Later versions must be able to read it.
type Daemon struct {
	Version  int         `json:"version"`
	Dir      string      `json:"dir"`    // the directory of the step that has this copy of the record
	Folder   string      `json:"folder"` // root's, with two directories of the user's in it
	Inode    [2]uint64   `json:"inode"`  // of Folder, with its device; 0 while Folder is empty
	GPUs     nvidia.GPUs `json:"gpus"`
	Unfenced bool        `json:"unfenced"`
	User
	PID int `json:"pid"` // also its session's; 0 until it is about to start

	Starting bool     `json:"starting,omitempty"` // no step may join it: it has not answered yet, or is being stopped
	Named    bool     `json:"named,omitempty"`    // it has the job's name or, before its start, is to take that name
	Cgroups  []Cgroup `json:"cgroups,omitempty"`
	Logs     string   `json:"logs,omitempty"` // the LogsVar of the step that started it
}

// New describes a daemon that has not started.
func New(dir string, job uint32, gpus []nvidia.GPU, unfenced bool) Daemon {
	// Seeded by the kernel, so nobody can take the name first. crypto/rand would slow every srun's start.
	folder := fmt.Sprintf(folderFormat, job, rand.Uint64())
	return Daemon{Version: rundir.Version, Dir: dir, Folder: folder, GPUs: gpus, Unfenced: unfenced}
}

// Job returns the id of the job that it belongs to.
func (d Daemon) Job() (job uint32) {
	_, _ = fmt.Sscanf(d.Folder, folderPrefix+"%d.", &job) // Valid has seen to that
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
func (d Daemon) isSame(other Daemon) bool { return d.Folder == other.Folder }

// step returns the name of the directory that has this copy.
func (d Daemon) step() string { return filepath.Base(d.Dir) }

// Pipes returns the directory of its sockets.
func (d Daemon) Pipes() string { return d.Folder + "/" + pipesName }

// IsOurs reports whether a value of PipesVar is from this plugin, and not a user's own.
func IsOurs(pipes string) bool { return strings.HasPrefix(pipes, folderPrefix) }
