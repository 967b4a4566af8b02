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
	// Visible, unless empty, replaces CUDA_VISIBLE_DEVICES: a client counts numbers within
	// the daemon's GPUs, which Slurm does not.
	Visible string
	// Renames holds pairs of a name that Slurm may use and a UUID. Without a fence, only
	// Slurm's own value tells whether a task is bound to just some of the step's GPUs.
	Renames []string
}

// Client returns the environment of a task that has these of the daemon's GPUs. It has UUIDs
// only where numbers would name other GPUs, since some programs crash on them.
func (d Daemon) Client(gpus nvidia.GPUs) *Client {
	c := &Client{Pipes: d.TasksPipes()}
	if len(gpus) != len(d.GPUs) {
		c.Visible = gpus.UUIDs()
	} else if d.Unfenced {
		c.Visible = numbers(len(gpus))
	}
	for _, gpu := range gpus {
		if d.Unfenced {
			c.Renames = append(c.Renames, fmt.Sprint(gpu.Index), gpu.UUID, gpu.UUID, gpu.UUID)
		}
	}
	return c
}

// guest is Client for a task that does not hold the daemon, and so may outlive it. Another daemon can then take
// the job's name. And with no daemon and no fence, a number counts among all the GPUs of the node.
func (d Daemon) guest(gpus nvidia.GPUs) *Client {
	c := d.Client(gpus)
	c.Pipes = d.Pipes()
	if d.Unfenced && slices.ContainsFunc(gpus, func(gpu nvidia.GPU) bool { return gpu.Index >= len(gpus) }) {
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

// Pick returns the daemon for a task that can use these devices, in a step to which Slurm has assigned so
// many GPUs. If the task's GPUs have daemons but none can serve it, it returns a warning.
func (all Holds) Pick(usable []int, assigned int, isSteps func(device, index int) bool, inherited string) (client *Client, warning string) {
	for _, daemon := range all {
		gpus := slices.DeleteFunc(slices.Clone(daemon.GPUs), func(gpu nvidia.GPU) bool {
			return !slices.Contains(usable, gpu.Device) || (daemon.Unfenced && !isSteps(gpu.Device, gpu.Index))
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
