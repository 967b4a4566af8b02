package cmode

import (
	"cmp"
	"errors"
	"fmt"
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
type listing []struct {
	GPU
	err error
}

func list(driver Driver) (listing, error) {
	count, err := driver.Count()
	if err != nil {
		return nil, err
	}
	gpus := make(listing, count)
	for i := range gpus {
		gpus[i].GPU, gpus[i].err = driver.Describe(i)
	}
	return gpus, nil
}

func (l listing) find(device int) (GPU, error) {
	var trouble error
	for _, gpu := range l {
		if gpu.err == nil && gpu.Device == device {
			return gpu.GPU, nil
		}
		if !errors.Is(gpu.err, ErrFenced) {
			trouble = cmp.Or(trouble, gpu.err)
		}
	}
	return GPU{}, cmp.Or(trouble, errors.New("the driver lists no such GPU"))
}
