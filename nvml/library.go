package nvml

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	nv "github.com/NVIDIA/go-nvml/pkg/nvml"
	"golang.org/x/sys/unix"

	"gpu_cmode/internal/trusted"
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
	"nvmlDeviceGetMinorNumber",
	"nvmlDeviceGetUUID",
	"nvmlDeviceGetName",
	"nvmlDeviceGetComputeMode",
	"nvmlDeviceSetComputeMode",
}

// use starts NVML at the first call.
func (d *Driver) use() error {
	d.once.Do(func() { d.err = d.start() })
	return d.err
}

func (d *Driver) start() error {
	if d.lib == nil {
		if err := d.open(); err != nil {
			return trusted.LoadError{Cause: err}
		}
	}
	if err := limitOpenFiles(); err != nil {
		return err
	}
	ret := d.lib.Init()
	if ret == nv.ERROR_DRIVER_NOT_LOADED {
		return fmt.Errorf("%w: %w", ErrNoDriver, failure("nvmlInit", ret))
	}
	return failure("nvmlInit", ret)
}

// maxOpenFiles leaves a worker two descriptors for each of 32,000 tasks. Only a test changes it.
var maxOpenFiles uint64 = 1 << 16

// limitOpenFiles lowers the soft limit, which Go has raised to the hard one. Some drivers size a table by that
// limit: at 2^30, a usual value in containers and on new systems, the table takes about 50 GB.
func limitOpenFiles() error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil || limit.Cur <= maxOpenFiles {
		return err
	}
	limit.Cur = maxOpenFiles
	return unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)
}

// open loads the library before go-nvml's Init does, since Init would drop the loader's error
// message. The loader then gives go-nvml this same library.
func (d *Driver) open() error {
	path, err := trusted.Find(d.Directories, library)
	if err != nil {
		return err
	}
	file := dl.New(cmp.Or(path, library), dl.RTLD_LAZY|dl.RTLD_GLOBAL)
	if err := file.Open(); err != nil {
		const advice = "if it is installed elsewhere, give its directory as nvidia_path= in plugstack.conf"
		return fmt.Errorf("%w: %w; %s", ErrNoDriver, err, advice)
	}
	d.lib, d.lookup = nv.New(), file.Lookup
	for _, symbol := range required {
		if err := d.need(symbol); err != nil {
			return err
		}
	}
	return nil
}

func (d *Driver) need(symbol string) error {
	if d.lookup(symbol) != nil {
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
