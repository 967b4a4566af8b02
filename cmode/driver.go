package cmode

import (
	"context"
	"errors"
	"sync"
	"time"

	"gpu_cmode/internal/crash"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
)

// cards asks the driver which GPUs there are.
type cards struct {
	driver  nvidia.Driver
	indices sync.Map // by device number, the index at which the driver last named it
}

func (c *cards) describe(index int) (nvidia.GPU, error) {
	gpu, err := c.driver.Describe(index)
	if err == nil {
		c.indices.Store(gpu.Device, index)
	}
	return gpu, err
}

// list describes every GPU. One that hangs holds up no other.
func (c *cards) list(ctx context.Context) (nvidia.GPUs, error) {
	count, err := timed.Start(c.driver.Count).Wait(ctx)
	if err != nil {
		return nil, err
	}
	calls := make([]*timed.Call[nvidia.GPU], count)
	for i := range calls {
		calls[i] = timed.Start(func() (nvidia.GPU, error) { return c.describe(i) })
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

// at returns the card that the driver has at a device. The driver goes by index, and wakes
// each GPU that it is asked about. So we ask about the others only if the guess is wrong or
// slow, and wait for none of them once the card is found.
func (c *cards) at(device, guess int) (nvidia.GPU, error) {
	count, err := c.driver.Count()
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
				card, err := c.describe(index)
				answers <- answer{card, err}
			})
		}
	}
	ask(min(guess, max(count-1, 0)))

	err = nvidia.ErrNoSuchGPU
	timeout := time.After(guessTimeout)
	for heard := 0; heard < count; {
		select {
		case a := <-answers:
			heard++
			if a.err == nil && a.card.Device == device {
				return a.card, nil
			}
			if a.err != nil && !errors.Is(a.err, nvidia.ErrFenced) {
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
