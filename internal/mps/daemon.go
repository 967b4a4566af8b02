// Package mps starts, finds and stops NVIDIA's MPS control daemons. A daemon runs as the
// job's user, in a folder that the user can write. So root believes only its own record of
// the daemon, and does whatever it does in that folder as the user.
package mps

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// PipesVar tells a CUDA program where its daemon is.
	PipesVar = "CUDA_MPS_PIPE_DIRECTORY"
	// folderPrefix is also in spank/step.c. Containers pass /dev/shm on, but not /run or /tmp.
	folderPrefix = "/dev/shm/gpu_cmode."
)

// GPU is one of a daemon's GPUs.
type GPU struct {
	Device int    `json:"device"`
	Index  int    `json:"index"` // in NVML's order
	UUID   string `json:"uuid"`
}

// User is whose daemon it is.
type User struct {
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Groups []uint32 `json:"groups"`
}

// Daemon is root's record of a daemon. Later releases must be able to read it.
type Daemon struct {
	Version  int       `json:"version"`
	Dir      string    `json:"dir"`    // the folder of the step that owns it, where this record is
	Folder   string    `json:"folder"` // root's, with two of the user's in it
	Inode    [2]uint64 `json:"inode"`  // of Folder, with its device; 0 until PID is known
	GPUs     []GPU     `json:"gpus"`
	Unfenced bool      `json:"unfenced"`
	User
	PID int `json:"pid"` // also its session's; 0 until it is about to start
}

// New describes a daemon that has not started.
func New(dir string, job uint32, gpus []GPU, unfenced bool) Daemon {
	// Seeded by the kernel, so nobody can take the name first. crypto/rand would slow every srun's start.
	folder := fmt.Sprintf("%s%d.%016x", folderPrefix, job, rand.Uint64())
	return Daemon{Version: 1, Dir: dir, Folder: folder, GPUs: gpus, Unfenced: unfenced}
}

// Pipes returns the value of PipesVar.
func (d Daemon) Pipes() string { return d.Folder + "/pipes" }

// openFolder opens the daemon's folder below root, which may be the "/" of a process that
// the user controls. It fails unless it finds the folder that we made.
func (d Daemon) openFolder(root string) (*os.File, error) {
	folder, err := os.OpenFile(root+d.Folder, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	var info unix.Stat_t
	if unix.Fstat(int(folder.Fd()), &info) != nil || info.Uid != 0 || d.PID != 0 && d.Inode != [2]uint64{info.Dev, info.Ino} {
		_ = folder.Close()
		return nil, errors.New(d.Folder + " is not the daemon's folder")
	}
	return folder, nil
}

// IsOurs reports whether a value of PipesVar is from this plugin, and not a user's own.
func IsOurs(pipes string) bool { return strings.HasPrefix(pipes, folderPrefix) }

func (d Daemon) recordPath() string { return fmt.Sprintf("%s/mps%d", d.Dir, d.GPUs[0].Device) }

func (d Daemon) save() error {
	data, err := json.Marshal(d)
	if err != nil {
		return err
	}
	temporary := filepath.Join(d.Dir, "."+filepath.Base(d.recordPath()))
	if err := os.WriteFile(temporary, append(data, '\n'), 0o600); err != nil {
		return err
	}
	return os.Rename(temporary, d.recordPath())
}

// List returns the daemons that a step's folder records.
func List(dir string) (daemons []Daemon) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), "mps") {
			continue
		}
		var d Daemon
		data, _ := os.ReadFile(filepath.Join(dir, entry.Name()))
		if json.Unmarshal(data, &d) == nil && d.UID != 0 && len(d.GPUs) > 0 && IsOurs(filepath.Clean(d.Folder)) {
			d.Dir = dir
			daemons = append(daemons, d)
		}
	}
	return daemons
}

// Serving returns the step's daemon that has started for all of the devices.
func Serving(dir string, devices []int) (Daemon, bool) {
	for _, d := range List(dir) {
		lacks := func(device int) bool {
			return !slices.ContainsFunc(d.GPUs, func(gpu GPU) bool { return gpu.Device == device })
		}
		if d.PID != 0 && !slices.ContainsFunc(devices, lacks) {
			return d, true
		}
	}
	return Daemon{}, false
}

// Client is what a task needs in its environment.
type Client struct {
	Pipes string
	// Visible, unless empty, replaces CUDA_VISIBLE_DEVICES: a client counts numbers within
	// the daemon's GPUs, which Slurm does not.
	Visible string
	// Renames holds pairs of a name that Slurm may use and a UUID. Without a fence, only
	// Slurm's own value tells which of the step's GPUs a task is bound to.
	Renames []string
}

// Client returns the environment of a task that has these of the daemon's GPUs.
func (d Daemon) Client(gpus []GPU) *Client {
	c := &Client{Pipes: d.Pipes()}
	if d.Unfenced || len(gpus) != len(d.GPUs) {
		c.Visible = uuids(gpus)
	}
	for _, gpu := range gpus {
		if d.Unfenced {
			c.Renames = append(c.Renames, fmt.Sprint(gpu.Index), gpu.UUID, gpu.UUID, gpu.UUID)
		}
	}
	return c
}

func uuids(gpus []GPU) string {
	var names []string
	for _, gpu := range gpus {
		names = append(names, gpu.UUID)
	}
	return strings.Join(names, ",")
}
