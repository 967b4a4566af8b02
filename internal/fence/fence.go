// Package fence asks the kernel which GPUs a process can open.
// A fence is the cgroup rule with which Slurm keeps a process from other jobs' GPUs.
package fence

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// Files is what there is to probe in /dev.
type Files struct {
	Devices []int    // the N of each /dev/nvidiaN, in order
	Others  []string // through which GPUs of other vendors are used
}

// ListFiles looks into /dev on the host under root.
func ListFiles(root string) (files Files, err error) {
	for _, pattern := range []string{"kfd", "dri/renderD*"} {
		matches, _ := fs.Glob(os.DirFS(root+"/dev"), pattern)
		for _, match := range matches {
			files.Others = append(files.Others, "/dev/"+match)
		}
	}
	files.Devices, err = rundir.Numbered(root+"/dev", "nvidia")
	return files, err
}

// Paths returns the files in the order of an Answer.
func (f Files) Paths() []string { return append(nvidia.Paths(f.Devices), f.Others...) }

// Answer is what access(2) has said of each file, in one process. That call gives the same
// EPERM as open(), and does not wake the GPU.
type Answer []error

// Fence is which GPUs one process may use.
type Fence struct {
	Usable, Denied []int
	OtherVendor    bool  // it may use one of Files.Others
	Err            error // why nothing is known
}

// Read returns the fence of the process that gave an answer.
func (f Files) Read(answer Answer) (fence Fence) {
	if len(answer) != len(f.Paths()) {
		return Fence{Err: errors.New("the task has ended")}
	}
	for i, device := range f.Devices {
		switch {
		case answer[i] == nil:
			fence.Usable = append(fence.Usable, device)
		case errors.Is(answer[i], unix.EPERM):
			fence.Denied = append(fence.Denied, device)
		default:
			return Fence{Err: fmt.Errorf("%s: %w", nvidia.Path(device), answer[i])}
		}
	}
	fence.OtherVendor = slices.Contains(answer[len(f.Devices):], nil)
	return fence
}

// Exists reports whether any GPU is fenced off.
func (f Fence) Exists() bool { return len(f.Denied) > 0 }

// Union returns what any of the processes may use, and what is denied to any.
func Union(fences []Fence) (union Fence) {
	for _, f := range fences {
		union.Usable = append(union.Usable, f.Usable...)
		union.Denied = append(union.Denied, f.Denied...)
		union.OtherVendor = union.OtherVendor || f.OtherVendor
	}
	union.Usable = slices.Compact(slices.Sorted(slices.Values(union.Usable)))
	union.Denied = slices.Compact(slices.Sorted(slices.Values(union.Denied)))
	return union
}

const nvidiaVendor = "0x10de"

// HasNVIDIA reports whether the kernel sees a GPU of NVIDIA's, with or without its driver.
func HasNVIDIA(root string, files Files) bool {
	if len(files.Devices) > 0 {
		return true
	}
	cards, _ := os.ReadDir(root + "/sys/bus/pci/devices")
	return slices.ContainsFunc(cards, func(card fs.DirEntry) bool {
		dir := root + "/sys/bus/pci/devices/" + card.Name()
		vendor, _ := os.ReadFile(dir + "/vendor")
		class, _ := os.ReadFile(dir + "/class")
		return strings.TrimSpace(string(vendor)) == nvidiaVendor && strings.HasPrefix(string(class), "0x03")
	})
}

// IsCgroupV1 reports whether this process's fence is one of cgroup v1.
func IsCgroupV1(root string) bool {
	cgroups, _ := os.ReadFile(root + "/proc/self/cgroup")
	return strings.Contains(string(cgroups), ":devices:")
}
