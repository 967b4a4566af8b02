// Package nvml is cmode.Driver on NVIDIA's management library, through go-nvml.
package nvml

import (
	"errors"
	"fmt"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	nv "github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu_cmode/cmode"
)

const library = "libnvidia-ml.so.1"

// ErrNoDriver says that the library or the kernel's module is missing.
var ErrNoDriver = errors.New("no NVIDIA driver")

// go-nvml binds late, and calling a symbol that the library lacks kills the process.
var required = []string{
	"nvmlInit_v2",
	"nvmlErrorString",
	"nvmlDeviceGetCount_v2",
	"nvmlDeviceGetHandleByIndex_v2",
	"nvmlDeviceGetHandleByUUID",
	"nvmlDeviceGetMinorNumber",
	"nvmlDeviceGetUUID",
	"nvmlDeviceGetComputeMode",
	"nvmlDeviceSetComputeMode",
}

var modes = map[cmode.Mode]nv.ComputeMode{
	cmode.Shared:     nv.COMPUTEMODE_DEFAULT,
	cmode.Exclusive:  nv.COMPUTEMODE_EXCLUSIVE_PROCESS,
	cmode.Prohibited: nv.COMPUTEMODE_PROHIBITED,
}

// Driver is the host's NVIDIA driver. Its zero value is ready: NVML starts at the first
// call, and ends with the process.
type Driver struct {
	once sync.Once
	lib  *dl.DynamicLibrary
	err  error
}

func (d *Driver) start() error {
	d.once.Do(func() {
		// Open the library ourselves first: go-nvml's Init drops the loader's words.
		d.lib = dl.New(library, dl.RTLD_LAZY|dl.RTLD_GLOBAL)
		if err := d.lib.Open(); err != nil {
			d.err = fmt.Errorf("%w: %w", ErrNoDriver, err)
			return
		}
		for _, symbol := range required {
			if d.err = d.need(symbol); d.err != nil {
				return
			}
		}
		ret := nv.Init()
		if d.err = failure("nvmlInit", ret); ret == nv.ERROR_DRIVER_NOT_LOADED {
			d.err = fmt.Errorf("%w: %w", ErrNoDriver, d.err)
		}
	})
	return d.err
}

func (d *Driver) need(symbol string) error {
	if d.lib.Lookup(symbol) != nil {
		return fmt.Errorf("%s lacks %s: update the NVIDIA driver", library, symbol)
	}
	return nil
}

func failure(call string, ret nv.Return) error {
	if ret == nv.SUCCESS {
		return nil
	}
	return fmt.Errorf("%s: %w", call, ret)
}

// Count implements cmode.Driver.
func (d *Driver) Count() (int, error) {
	if err := d.start(); err != nil {
		return 0, err
	}
	count, ret := nv.DeviceGetCount()
	return count, failure("nvmlDeviceGetCount", ret)
}

// Describe implements cmode.Driver.
func (d *Driver) Describe(index int) (gpu cmode.GPU, err error) {
	if err := d.start(); err != nil {
		return gpu, err
	}
	device, ret := nv.DeviceGetHandleByIndex(index)
	if ret == nv.ERROR_NO_PERMISSION {
		return gpu, cmode.ErrFenced
	} else if ret != nv.SUCCESS {
		return gpu, failure("nvmlDeviceGetHandleByIndex", ret)
	}
	if gpu.Device, ret = device.GetMinorNumber(); ret != nv.SUCCESS {
		return gpu, failure("nvmlDeviceGetMinorNumber", ret)
	}
	if gpu.UUID, ret = device.GetUUID(); ret != nv.SUCCESS {
		return gpu, failure("nvmlDeviceGetUUID", ret)
	}
	if d.need("nvmlDeviceGetMigMode") == nil { // else the driver is older than MIG
		current, _, ret := device.GetMigMode()
		if ret != nv.SUCCESS && ret != nv.ERROR_NOT_SUPPORTED {
			return gpu, failure("nvmlDeviceGetMigMode", ret)
		}
		gpu.MIG = ret == nv.SUCCESS && current == nv.DEVICE_MIG_ENABLE
	}
	return gpu, nil
}

func (d *Driver) device(uuid string) (nv.Device, error) {
	if err := d.start(); err != nil {
		return nil, err
	}
	device, ret := nv.DeviceGetHandleByUUID(uuid)
	return device, failure("nvmlDeviceGetHandleByUUID", ret)
}

// Mode implements cmode.Driver.
func (d *Driver) Mode(uuid string) (cmode.Mode, error) {
	device, err := d.device(uuid)
	if err != nil {
		return "", err
	}
	number, ret := device.GetComputeMode()
	if ret != nv.SUCCESS {
		return "", failure("nvmlDeviceGetComputeMode", ret)
	}
	for mode, n := range modes {
		if n == number {
			return mode, nil
		}
	}
	return "", fmt.Errorf("the driver reports compute mode %d, which gpu_cmode does not know", number)
}

// SetMode implements cmode.Driver.
func (d *Driver) SetMode(uuid string, mode cmode.Mode) error {
	number, ok := modes[mode]
	if !ok {
		return errors.New("no such compute mode")
	}
	device, err := d.device(uuid)
	if err != nil {
		return err
	}
	return failure("nvmlDeviceSetComputeMode", device.SetComputeMode(number))
}

// Persistent reports whether a GPU is in persistence mode, without which the driver may
// forget an idle GPU's compute mode.
func (d *Driver) Persistent(uuid string) (bool, error) {
	device, err := d.device(uuid)
	if err == nil {
		err = d.need("nvmlDeviceGetPersistenceMode")
	}
	if err != nil {
		return false, err
	}
	state, ret := device.GetPersistenceMode()
	return state == nv.FEATURE_ENABLED, failure("nvmlDeviceGetPersistenceMode", ret)
}
