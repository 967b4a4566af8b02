package cmode

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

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

func devicePath(device int) string { return fmt.Sprintf("/dev/nvidia%d", device) }

// listing is the driver's answer for each index. A GPU that is in trouble has an error
// here, which matters only to those who want that GPU.
type listing []listed

type listed struct {
	GPU
	index int
	err   error
}

func (n *Node) describe(index int) (GPU, error) {
	gpu, err := n.driver.Describe(index)
	if err == nil {
		n.described.Store(gpu.UUID, true)
	}
	return gpu, err
}

// list describes every GPU. One that hangs holds up no other.
func (n *Node) list(ctx context.Context) (listing, error) {
	count, err := timed.Start(n.driver.Count).Wait(ctx)
	if err != nil {
		return nil, err
	}
	calls := make([]*timed.Call[GPU], count)
	for i := range calls {
		calls[i] = timed.Start(func() (GPU, error) { return n.describe(i) })
	}
	gpus := make(listing, count)
	for i, call := range calls {
		gpus[i].index = i
		gpus[i].GPU, gpus[i].err = call.Wait(ctx)
	}
	return gpus, nil
}

func (l listing) find(device int) (listed, bool) {
	i := slices.IndexFunc(l, func(gpu listed) bool { return gpu.err == nil && gpu.Device == device })
	if i < 0 {
		return listed{}, false
	}
	return l[i], true
}

// troubles returns the errors of the GPUs that the driver could not even name.
func (l listing) troubles() (errs []error) {
	for _, gpu := range l {
		if gpu.err != nil && !errors.Is(gpu.err, ErrFenced) {
			errs = append(errs, gpu.err)
		}
	}
	return errs
}

func (l listing) anyMIG() bool {
	return slices.ContainsFunc(l, func(gpu listed) bool { return gpu.err == nil && gpu.MIG })
}

// guessPatience is how long one GPU may take to wake, before we look among the others.
const guessPatience = 4 * time.Second

var errNoSuchGPU = errors.New("the driver lists no such GPU")

// likelyIndex guesses, without the driver, the index of a GPU in this process.
func (n *Node) likelyIndex(device int, r *record) int {
	files, _ := n.gpuFiles()
	own, _ := n.probe(files, nil)
	if r.Index != nil && !own.fenced() {
		return *r.Index
	}
	return slices.Index(own.usable, device)
}

// locate has the driver describe a recorded GPU, so that it knows its UUID. It wakes other
// GPUs only if the guess is wrong, and waits for none of them.
func (n *Node) locate(device int, r *record) error {
	if _, ok := n.described.Load(r.UUID); ok {
		return nil
	}
	count, err := n.driver.Count()
	if err != nil {
		return err
	}
	try := func(index int) error {
		gpu, err := n.describe(index)
		if errors.Is(err, ErrFenced) || err == nil && gpu.UUID != r.UUID {
			return errNoSuchGPU
		}
		return err
	}
	answers, asked := make(chan error, count), map[int]bool{}
	ask := func(index int) {
		if index >= 0 && index < count && !asked[index] {
			asked[index] = true
			go func() { answers <- try(index) }()
		}
	}
	ask(max(n.likelyIndex(device, r), 0))
	err = errNoSuchGPU
	for heard, patience := 0, time.After(guessPatience); heard < count; {
		select {
		case answer := <-answers:
			if heard++; answer == nil {
				return nil
			} else if !errors.Is(answer, errNoSuchGPU) {
				err = answer
			}
		case <-patience:
		}
		for i := range count {
			ask(i)
		}
	}
	return err
}
