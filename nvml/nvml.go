// Package nvml is nvidia.Driver on NVIDIA's management library, through go-nvml.
package nvml

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"gpu_cmode/internal/nvidia"

	nv "github.com/NVIDIA/go-nvml/pkg/nvml"
)

var modes = map[nvidia.Mode]nv.ComputeMode{
	nvidia.Shared:     nv.COMPUTEMODE_DEFAULT,
	nvidia.Exclusive:  nv.COMPUTEMODE_EXCLUSIVE_PROCESS,
	nvidia.Prohibited: nv.COMPUTEMODE_PROHIBITED,
}

// Driver is the host's NVIDIA driver. Its zero value is ready: NVML starts at the first
// call, and ends with the process.
type Driver struct {
	Directories []string // to look for the library in, before the system's

	once    sync.Once
	err     error        // why NVML has not started
	lib     nv.Interface // nil until the library is open
	lookup  func(symbol string) error
	handles sync.Map // by UUID
}

// Count implements nvidia.Driver.
func (d *Driver) Count() (int, error) {
	if err := d.use(); err != nil {
		return 0, err
	}
	count, ret := d.lib.DeviceGetCount()
	return count, failure("nvmlDeviceGetCount", ret)
}

// Describe implements nvidia.Driver.
func (d *Driver) Describe(index int) (gpu nvidia.GPU, err error) {
	if err := d.use(); err != nil {
		return gpu, err
	}
	device, ret := d.lib.DeviceGetHandleByIndex(index)
	if ret == nv.ERROR_NO_PERMISSION {
		return gpu, nvidia.ErrDenied
	} else if ret != nv.SUCCESS {
		return gpu, failure("nvmlDeviceGetHandleByIndex", ret)
	}
	gpu.Index = index
	if gpu.Device, ret = device.GetMinorNumber(); ret != nv.SUCCESS {
		return gpu, failure("nvmlDeviceGetMinorNumber", ret)
	}
	if gpu.UUID, ret = device.GetUUID(); ret != nv.SUCCESS {
		return gpu, failure("nvmlDeviceGetUUID", ret)
	}
	if gpu.Model, ret = device.GetName(); ret != nv.SUCCESS {
		gpu.Model = gpu.UUID // a card that will not say may differ from all others
	}
	d.handles.Store(gpu.UUID, device)
	if d.need("nvmlDeviceGetMigMode") == nil { // else the driver is older than MIG
		current, _, ret := device.GetMigMode()
		if ret != nv.SUCCESS && ret != nv.ERROR_NOT_SUPPORTED {
			return gpu, failure("nvmlDeviceGetMigMode", ret)
		}
		gpu.MIG = ret == nv.SUCCESS && current == nv.DEVICE_MIG_ENABLE
	}
	return gpu, nil
}

// with calls work for a GPU that Describe has returned. NVML's own lookup by UUID
// may wake every GPU, and fails if any GPU is lost.
func (d *Driver) with(uuid string, work func(nv.Device) error) error {
	device, ok := d.handles.Load(uuid)
	if !ok {
		return nvidia.ErrNoSuchGPU
	}
	return work(device.(nv.Device))
}

// Mode implements nvidia.Driver.
func (d *Driver) Mode(uuid string) (found nvidia.Mode, err error) {
	err = d.with(uuid, func(device nv.Device) error {
		number, ret := device.GetComputeMode()
		if ret != nv.SUCCESS {
			return failure("nvmlDeviceGetComputeMode", ret)
		}
		for mode, n := range modes {
			if n == number {
				found = mode
				return nil
			}
		}
		return fmt.Errorf("the driver reports compute mode %d, which gpu_cmode does not know", number)
	})
	return found, err
}

// SetMode implements nvidia.Driver.
func (d *Driver) SetMode(uuid string, mode nvidia.Mode) error {
	number, ok := modes[mode]
	if !ok {
		return errors.New("no such compute mode")
	}
	return d.with(uuid, func(device nv.Device) error {
		ret := device.SetComputeMode(number)
		err := failure("nvmlDeviceSetComputeMode", ret)
		if ret == nv.ERROR_NO_PERMISSION && inUserNamespace() {
			err = fmt.Errorf("%w: the job has its own user namespace, so ask for the mode on sbatch or salloc", err)
		}
		if ret == nv.ERROR_NO_PERMISSION || ret == nv.ERROR_NOT_SUPPORTED {
			return notAllowed{err}
		}
		return err
	})
}

// notAllowed is nvidia.ErrNotAllowed in NVML's own words.
type notAllowed struct{ error }

func (e notAllowed) Unwrap() []error { return []error{e.error, nvidia.ErrNotAllowed} }

// inUserNamespace reports whether this process is outside the machine's first user namespace. The driver lets root
// set a mode only in that first one, for which the kernel has a fixed number.
func inUserNamespace() bool {
	name, err := os.Readlink("/proc/self/ns/user")
	return err == nil && name != "user:[4026531837]"
}

// Persistent reports whether a GPU is in persistence mode, without which the driver may
// forget an idle GPU's compute mode.
func (d *Driver) Persistent(uuid string) (on bool, err error) {
	err = d.with(uuid, func(device nv.Device) error {
		if err := d.need("nvmlDeviceGetPersistenceMode"); err != nil {
			return err
		}
		state, ret := device.GetPersistenceMode()
		on = state == nv.FEATURE_ENABLED
		return failure("nvmlDeviceGetPersistenceMode", ret)
	})
	return on, err
}
