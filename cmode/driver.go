package cmode

import (
	"context"
	"errors"

	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/timed"
)

// Driver is what the rules need of NVML. It starts at its first call, which may take
// seconds, and any call may never return. It must be safe for concurrent use.
type Driver interface {
	// Count returns how many indices there are. Fenced GPUs may or may not be among them.
	Count() (int, error)
	// Describe returns the GPU at an index, or ErrFenced.
	Describe(index int) (GPU, error)
	Mode(uuid string) (Mode, error)
	SetMode(uuid string, mode Mode) error
}

// ErrFenced is a Driver's answer for a GPU that the caller's cgroup may not use.
var ErrFenced = errors.New("the GPU is fenced off from this process")

// GPU identifies a GPU.
type GPU struct {
	Device int // the N of /dev/nvidiaN
	UUID   string
	MIG    bool
}

func cardOf(gpu fence.GPU) GPU { return GPU{Device: gpu.Device, UUID: gpu.UUID, MIG: gpu.MIG} }

func (n *Node) describe(index int) (GPU, error) {
	gpu, err := n.driver.Describe(index)
	if err == nil {
		n.indices.Store(gpu.Device, index)
	}
	return gpu, err
}

// list describes every GPU. One that hangs holds up no other.
func (n *Node) list(ctx context.Context) (fence.GPUs, error) {
	count, err := timed.Start(n.driver.Count).Wait(ctx)
	if err != nil {
		return nil, err
	}
	calls := make([]*timed.Call[GPU], count)
	for i := range calls {
		calls[i] = timed.Start(func() (GPU, error) { return n.describe(i) })
	}
	gpus := make(fence.GPUs, count)
	for i, call := range calls {
		gpu, err := call.Wait(ctx)
		gpus[i] = fence.GPU{Index: i, Device: gpu.Device, UUID: gpu.UUID, MIG: gpu.MIG, Err: err, Hidden: errors.Is(err, ErrFenced)}
	}
	return gpus, nil
}
