package nvidia

import (
	"errors"
	"slices"
	"strings"
)

// GPU is the driver's answer for one index. An MPS daemon's record stores the first three fields.
type GPU struct {
	Device int    `json:"device"` // the N of /dev/nvidiaN
	Index  int    `json:"index"`  // in NVML's order
	UUID   string `json:"uuid"`
	MIG    bool   `json:"-"`
	Model  string `json:"-"`
	Err    error  `json:"-"` // with it, only Index is known
}

// GPUs is a list in the driver's order.
type GPUs []GPU

// Find returns the GPU behind a device file, if the driver has named it.
func (l GPUs) Find(device int) (GPU, bool) {
	if found := l.Among([]int{device}); len(found) > 0 {
		return found[0], true
	}
	return GPU{}, false
}

// Among returns the GPUs that the driver has named behind these device files.
func (l GPUs) Among(devices []int) GPUs {
	return l.where(func(gpu GPU) bool { return gpu.Err == nil && slices.Contains(devices, gpu.Device) })
}

// Named returns those that the driver has named.
func (l GPUs) Named() GPUs { return l.where(func(gpu GPU) bool { return gpu.Err == nil }) }

// WithMIG returns those that have MIG on.
func (l GPUs) WithMIG() GPUs { return l.where(func(gpu GPU) bool { return gpu.Err == nil && gpu.MIG }) }

// Whole returns those that have a compute mode.
func (l GPUs) Whole() GPUs { return l.where(func(gpu GPU) bool { return gpu.Err == nil && !gpu.MIG }) }

// Devices returns the device numbers, in ascending order.
func (l GPUs) Devices() (devices []int) {
	for _, gpu := range l {
		devices = append(devices, gpu.Device)
	}
	slices.Sort(devices)
	return devices
}

// UUIDs returns them as a value of CUDA_VISIBLE_DEVICES.
func (l GPUs) UUIDs() string {
	var names []string
	for _, gpu := range l {
		names = append(names, gpu.UUID)
	}
	return strings.Join(names, ",")
}

// Failed returns those that the driver could not even name.
func (l GPUs) Failed() GPUs {
	return l.where(func(gpu GPU) bool { return gpu.Err != nil && !errors.Is(gpu.Err, ErrDenied) })
}

// Count returns how many of the device files have a GPU behind them, working or lost.
func (l GPUs) Count(devices []int) int {
	return min(len(l.Among(devices))+len(l.Failed()), len(devices))
}

func (l GPUs) where(wanted func(GPU) bool) (found GPUs) {
	for _, gpu := range l {
		if wanted(gpu) {
			found = append(found, gpu)
		}
	}
	return found
}
