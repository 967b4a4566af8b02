package cmode

import (
	"context"
	"errors"
	"slices"
	"time"

	"gpu_cmode/internal/crash"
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

func (n *Node) describe(index int) (GPU, error) {
	gpu, err := n.driver.Describe(index)
	if err == nil {
		n.described.Store(gpu.UUID, true)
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

// guessPatience is how long one GPU may take to wake, before we look among the others.
const guessPatience = 4 * time.Second

// likelyIndex guesses, without the driver, a GPU's index in a process that has this fence.
func likelyIndex(own fence.Fence, device int, r *record) int {
	if r.Index != nil && !own.Exists() {
		return *r.Index
	}
	return slices.Index(own.Usable, device)
}

// locate has the driver describe a recorded GPU, so that it knows its UUID. It wakes other
// GPUs only if the guess is wrong or slow, and waits for none of them.
func (n *Node) locate(device int, r *record) error {
	if _, ok := n.described.Load(r.UUID); ok {
		return nil
	}
	count, err := n.driver.Count()
	if err != nil {
		return err
	}
	answers, asked := make(chan error, count), map[int]bool{}
	ask := func(index int) {
		if index < count && !asked[index] {
			asked[index] = true
			crash.Go(func() { answers <- n.isAt(index, r.UUID) })
		}
	}
	files, _ := fence.ListFiles(n.root) // without them, the guess is 0
	ask(max(likelyIndex(n.ownFence(files), device, r), 0))

	err = fence.ErrNoSuchGPU
	patience := time.After(guessPatience)
	for heard := 0; heard < count; {
		select {
		case answer := <-answers:
			heard++
			if answer == nil {
				return nil
			}
			if !errors.Is(answer, fence.ErrNoSuchGPU) {
				err = answer
			}
		case <-patience:
		}
		for index := range count {
			ask(index)
		}
	}
	return err
}

// isAt returns nil if the driver has that GPU at that index.
func (n *Node) isAt(index int, uuid string) error {
	gpu, err := n.describe(index)
	if errors.Is(err, ErrFenced) || (err == nil && gpu.UUID != uuid) {
		return fence.ErrNoSuchGPU
	}
	return err
}
