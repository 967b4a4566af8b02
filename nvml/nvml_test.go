package nvml

import (
	"errors"
	"fmt"
	"testing"

	nv "github.com/NVIDIA/go-nvml/pkg/nvml"
	nvmock "github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gpu_cmode/internal/nvidia"
)

// card returns a healthy GPU that keeps its mode.
func card(minor int) *nvmock.Device {
	mode := nv.COMPUTEMODE_EXCLUSIVE_PROCESS
	return &nvmock.Device{
		GetMinorNumberFunc: func() (int, nv.Return) { return minor, nv.SUCCESS },
		GetUUIDFunc:        func() (string, nv.Return) { return fmt.Sprint("GPU-", minor), nv.SUCCESS },
		GetNameFunc:        func() (string, nv.Return) { return "A100", nv.SUCCESS },
		GetMigModeFunc:     func() (int, int, nv.Return) { return 0, 0, nv.ERROR_NOT_SUPPORTED },
		GetComputeModeFunc: func() (nv.ComputeMode, nv.Return) { return mode, nv.SUCCESS },
		SetComputeModeFunc: func(to nv.ComputeMode) nv.Return { mode = to; return nv.SUCCESS },
	}
}

// driverWith returns a Driver whose library is open. A nil card is denied by the device cgroup.
func driverWith(cards ...*nvmock.Device) (*Driver, *nvmock.Interface) {
	lib := &nvmock.Interface{
		InitFunc:           func() nv.Return { return nv.SUCCESS },
		DeviceGetCountFunc: func() (int, nv.Return) { return len(cards), nv.SUCCESS },
		DeviceGetHandleByIndexFunc: func(index int) (nv.Device, nv.Return) {
			if cards[index] == nil {
				return nil, nv.ERROR_NO_PERMISSION
			}
			return cards[index], nv.SUCCESS
		},
	}
	return &Driver{lib: lib, lookup: func(string) error { return nil }}, lib
}

func TestMIGIsOnOnlyIfItIsEnabledNow(t *testing.T) {
	const on, off = nv.DEVICE_MIG_ENABLE, nv.DEVICE_MIG_DISABLE
	for name, c := range map[string]struct {
		current, pending int
		ret              nv.Return
		mig, fails       bool
	}{
		"on":                 {on, on, nv.SUCCESS, true, false},
		"off":                {off, off, nv.SUCCESS, false, false},
		"on after a reset":   {off, on, nv.SUCCESS, false, false},
		"off after a reset":  {on, off, nv.SUCCESS, true, false},
		"a card without MIG": {on, on, nv.ERROR_NOT_SUPPORTED, false, false},
		"a lost card":        {off, off, nv.ERROR_GPU_IS_LOST, false, true},
	} {
		device := card(5)
		device.GetMigModeFunc = func() (int, int, nv.Return) { return c.current, c.pending, c.ret }
		d, _ := driverWith(nil, device)
		gpu, err := d.Describe(1)
		assert.Equal(t, c.fails, err != nil, name)
		assert.Equal(t, nvidia.GPU{Index: 1, Device: 5, UUID: "GPU-5", MIG: c.mig, Model: "A100"}, gpu, name)
	}
}

func TestSymbolThatAnOldDriverLacksIsNeverCalled(t *testing.T) {
	device := card(0)
	d, _ := driverWith(device)
	d.lookup = func(string) error { return assert.AnError }
	_, err := d.Describe(0)
	require.NoError(t, err)
	assert.Empty(t, device.GetMigModeCalls())
	_, err = d.Persistent("GPU-0")
	assert.ErrorContains(t, err, "lacks nvmlDeviceGetPersistenceMode")
}

func TestEachModeHasNVIDIAsNumber(t *testing.T) {
	other, device := card(0), card(1)
	d, _ := driverWith(other, nil, device)
	_, err := d.Describe(2)
	require.NoError(t, err)
	for mode, number := range map[nvidia.Mode]nv.ComputeMode{nvidia.Shared: 0, nvidia.Prohibited: 2, nvidia.Exclusive: 3} {
		require.NoError(t, d.SetMode("GPU-1", mode))
		set, _ := device.GetComputeMode()
		read, err := d.Mode("GPU-1")
		require.NoError(t, err)
		assert.Equal(t, []any{number, mode}, []any{set, read})
	}
	assert.Empty(t, other.SetComputeModeCalls())
	require.Equal(t, nv.SUCCESS, device.SetComputeMode(1))
	_, err = d.Mode("GPU-1")
	assert.ErrorContains(t, err, "compute mode 1")
	device.SetComputeModeFunc = func(nv.ComputeMode) nv.Return { return nv.ERROR_NOT_SUPPORTED }
	assert.ErrorIs(t, d.SetMode("GPU-1", nvidia.Shared), nv.ERROR_NOT_SUPPORTED)
}

func TestDeniedGPUAndMissingDriverAreToldFromOtherFaults(t *testing.T) {
	d, _ := driverWith(nil)
	_, err := d.Describe(0)
	assert.ErrorIs(t, err, nvidia.ErrDenied)
	assert.EqualError(t, d.SetMode("GPU-0", nvidia.Shared), "the driver lists no such GPU")

	for ret, isMissing := range map[nv.Return]bool{nv.ERROR_DRIVER_NOT_LOADED: true, nv.ERROR_UNKNOWN: false} {
		d, lib := driverWith()
		lib.InitFunc = func() nv.Return { return ret }
		_, err := d.Count()
		assert.ErrorIs(t, err, ret)
		assert.Equal(t, isMissing, errors.Is(err, ErrNoDriver))
	}
}

func TestOnlyNotSupportedAndNoPermissionAreNoFaultOfTheCard(t *testing.T) {
	device := card(0)
	d, lib := driverWith(device)
	_, err := d.Describe(0)
	require.NoError(t, err)
	for ret, isNoFault := range map[nv.Return]bool{nv.ERROR_NOT_SUPPORTED: true, nv.ERROR_NO_PERMISSION: true, nv.ERROR_UNKNOWN: false} {
		device.SetComputeModeFunc = func(nv.ComputeMode) nv.Return { return ret }
		assert.Equal(t, isNoFault, errors.Is(d.SetMode("GPU-0", nvidia.Shared), nvidia.ErrNotAllowed), ret)
	}
	assert.Len(t, lib.InitCalls(), 1)
}

func TestNVMLStartsUnderAModestLimitOnOpenFiles(t *testing.T) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	defer func(before uint64) { maxOpenFiles = before }(maxOpenFiles)
	maxOpenFiles = limit.Cur / 2
	d, lib := driverWith()
	lib.InitFunc = func() nv.Return {
		assert.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
		return nv.SUCCESS
	}
	_, err := d.Count()
	require.NoError(t, err)
	assert.Equal(t, maxOpenFiles, limit.Cur)
}
