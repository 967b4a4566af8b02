package mps

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"gpu_cmode/internal/nvidia"
)

// Client is what a task needs in its environment.
type Client struct {
	Pipes string
	// Visible, unless empty, replaces CUDA_VISIBLE_DEVICES. For an MPS client, "0" means the daemon's
	// first GPU, which need not be the GPU that Slurm means by "0".
	Visible string
	// Renames holds pairs of a name that Slurm may use and a UUID. Without a device cgroup, only
	// Slurm's own value tells whether a task is bound to just some of the step's GPUs.
	Renames []string
}

// Client returns the environment of a task that has these of the daemon's GPUs. It has UUIDs
// only where numbers would name other GPUs, since some programs crash on them.
func (d Daemon) Client(gpus nvidia.GPUs) *Client {
	c := &Client{Pipes: d.TasksPipes()}
	if len(gpus) != len(d.GPUs) {
		c.Visible = gpus.UUIDs()
	} else if d.NoDeviceCgroup {
		c.Visible = numbers(len(gpus))
	}
	for _, gpu := range gpus {
		if d.NoDeviceCgroup {
			c.Renames = append(c.Renames, fmt.Sprint(gpu.Index), gpu.UUID, gpu.UUID, gpu.UUID)
		}
	}
	return c
}

// guest is Client for a task that does not hold the daemon, and so may outlive it. Such a task must not get
// the job's link, which can pass to another daemon. Without a device cgroup it may also need UUIDs: once
// the daemon has gone, "0" means the node's first GPU.
func (d Daemon) guest(gpus nvidia.GPUs) *Client {
	c := d.Client(gpus)
	c.Pipes = d.Pipes()
	if d.NoDeviceCgroup && slices.ContainsFunc(gpus, func(gpu nvidia.GPU) bool { return gpu.Index >= len(gpus) }) {
		c.Visible = gpus.UUIDs()
	}
	return c
}

func numbers(count int) string {
	var names []string
	for i := range count {
		names = append(names, strconv.Itoa(i))
	}
	return strings.Join(names, ",")
}

// Pick returns the daemon for a task that can open the usable devices. assigned is how many GPUs Slurm gave its step.
// If the task's GPUs have daemons but none can serve it, Pick returns a warning.
func (all Holds) Pick(
	usable []int, assigned int, isSteps func(device, index int) bool, inherited string,
) (client *Client, warning string) {
	for _, daemon := range all {
		gpus := slices.DeleteFunc(slices.Clone(daemon.GPUs), func(gpu nvidia.GPU) bool {
			return !slices.Contains(usable, gpu.Device) || (daemon.NoDeviceCgroup && !isSteps(gpu.Device, gpu.Index))
		})
		// A client sees no GPU beyond its daemon's, so the task would lose the others.
		servesAll := len(gpus) >= min(len(usable), assigned)
		switch {
		case len(gpus) == 0:
		case daemon.Died:
			warning = "the job's MPS daemon has died, and CUDA may find its GPUs busy: " + daemon.wayToShared()
		case servesAll || daemon.TasksPipes() == inherited || daemon.Pipes() == inherited:
			return daemon.guest(gpus), ""
		default:
			warning = "no MPS daemon of the job has all of this step's GPUs, so CUDA will find some busy: " +
				"take the GPUs of one daemon, as with --gres=gpu:1"
		}
	}
	return nil, warning
}
