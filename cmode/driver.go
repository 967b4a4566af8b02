package cmode

import (
	"context"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
)

func (n *Node) describe(index int) (nvidia.GPU, error) {
	gpu, err := n.driver.Describe(index)
	if err == nil {
		n.indices.Store(gpu.Device, index)
	}
	return gpu, err
}

// list describes every GPU. One that hangs holds up no other.
func (n *Node) list(ctx context.Context) (nvidia.GPUs, error) {
	count, err := timed.Start(n.driver.Count).Wait(ctx)
	if err != nil {
		return nil, err
	}
	calls := make([]*timed.Call[nvidia.GPU], count)
	for i := range calls {
		calls[i] = timed.Start(func() (nvidia.GPU, error) { return n.describe(i) })
	}
	gpus := make(nvidia.GPUs, count)
	for i, call := range calls {
		gpu, err := call.Wait(ctx)
		gpu.Index, gpu.Err = i, err
		gpus[i] = gpu
	}
	return gpus, nil
}
