// Package mock is a nvidia.Driver for tests: GPUs that keep a mode, and faults on demand.
package mock

import (
	"errors"
	"fmt"
	"sync"

	"gpu_cmode/internal/nvidia"
)

// Driver is a node's GPUs. Set its fields before it is used.
type Driver struct {
	GPUs []nvidia.GPU // in the order of their indices
	// Fault, if set, runs before each call, with the method's name and the GPU's device
	// number (-1 for Count). It may block. An error from it fails the call.
	Fault func(method string, device int) error

	mu    sync.Mutex
	modes map[int]nvidia.Mode
	calls int
}

// New returns GPUs in exclusive mode with the given device numbers.
func New(devices ...int) *Driver {
	d := &Driver{modes: map[int]nvidia.Mode{}}
	for _, device := range devices {
		d.GPUs = append(d.GPUs, nvidia.GPU{Device: device, UUID: fmt.Sprintf("GPU-%d", device)})
		d.modes[device] = nvidia.Exclusive
	}
	return d
}

// Peek returns a GPU's mode without a call.
func (d *Driver) Peek(device int) nvidia.Mode {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.modes[device]
}

// Poke sets a GPU's mode without a call.
func (d *Driver) Poke(device int, mode nvidia.Mode) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.modes[device] = mode
}

// Calls returns how many calls have been made.
func (d *Driver) Calls() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.calls
}

func (d *Driver) call(method string, device int) error {
	d.mu.Lock()
	d.calls++
	d.mu.Unlock()
	if d.Fault == nil {
		return nil
	}
	return d.Fault(method, device)
}

func (d *Driver) callOn(method, uuid string) (device int, err error) {
	for _, gpu := range d.GPUs {
		if gpu.UUID == uuid && gpu.MIG {
			return 0, errors.New("not supported")
		} else if gpu.UUID == uuid {
			return gpu.Device, d.call(method, gpu.Device)
		}
	}
	return 0, errors.New("not found")
}

// Count implements nvidia.Driver.
func (d *Driver) Count() (int, error) { return len(d.GPUs), d.call("Count", -1) }

// Describe implements nvidia.Driver.
func (d *Driver) Describe(index int) (nvidia.GPU, error) {
	if err := d.call("Describe", d.GPUs[index].Device); err != nil {
		return nvidia.GPU{}, err
	}
	gpu := d.GPUs[index]
	gpu.Index = index
	return gpu, nil
}

// Mode implements nvidia.Driver.
func (d *Driver) Mode(uuid string) (nvidia.Mode, error) {
	device, err := d.callOn("Mode", uuid)
	if err != nil {
		return "", err
	}
	return d.Peek(device), nil
}

// SetMode implements nvidia.Driver.
func (d *Driver) SetMode(uuid string, mode nvidia.Mode) error {
	device, err := d.callOn("SetMode", uuid)
	if err == nil {
		d.Poke(device, mode)
	}
	return err
}
