package inventory

import (
	"context"
	"errors"
	"sync"
	"time"

	"gpu_cmode/internal/crash"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
)

// Lookup asks the driver which GPUs there are.
type Lookup struct {
	Driver  nvidia.Driver
	indices sync.Map // by device number, the index at which the driver last named it
}

func (l *Lookup) describe(index int) (nvidia.GPU, error) {
	gpu, err := l.Driver.Describe(index)
	if err == nil {
		l.indices.Store(gpu.Device, index)
	}
	return gpu, err
}

// List describes every GPU. A call that hangs for one GPU holds up no other. But such a GPU can also
// hang the driver's start, for every process that may open that GPU, and then nothing is known.
func (l *Lookup) List(ctx context.Context) (nvidia.GPUs, error) {
	count, err := timed.Start(l.Driver.Count).Wait(ctx)
	if err != nil {
		return nil, err
	}
	calls := make([]*timed.Call[nvidia.GPU], count)
	for i := range calls {
		calls[i] = timed.Start(func() (nvidia.GPU, error) { return l.describe(i) })
	}
	gpus := make(nvidia.GPUs, count)
	for i, call := range calls {
		gpu, err := call.Wait(ctx)
		gpu.Index, gpu.Err = i, err
		gpus[i] = gpu
	}
	return gpus, nil
}

// guessTimeout is how long one GPU may take to wake, before we look among the others.
const guessTimeout = 4 * time.Second

// At returns the card that the driver has at a device. The driver goes by index, and wakes
// each GPU that it is asked about. So we ask about the others only if the guess is wrong or
// slow, and wait for none of them once the card is found.
func (l *Lookup) At(device, guess int) (nvidia.GPU, error) {
	if index, seen := l.indices.Load(device); seen {
		guess = index.(int)
	}
	count, err := l.Driver.Count()
	if err != nil {
		return nvidia.GPU{}, err
	}
	type answer struct {
		card nvidia.GPU
		err  error
	}
	answers, asked := make(chan answer, count), map[int]bool{}
	ask := func(index int) {
		if index < count && !asked[index] {
			asked[index] = true
			crash.Go(func() {
				card, err := l.describe(index)
				answers <- answer{card, err}
			})
		}
	}
	ask(max(min(guess, count-1), 0))

	err = nvidia.ErrNoSuchGPU
	timeout := time.After(guessTimeout)
	for heard := 0; heard < count; {
		select {
		case a := <-answers:
			heard++
			if a.err == nil && a.card.Device == device {
				return a.card, nil
			}
			if a.err != nil && !errors.Is(a.err, nvidia.ErrDenied) {
				err = a.err
			}
		case <-timeout:
		}
		for index := range count {
			ask(index)
		}
	}
	return nvidia.GPU{}, err
}
