package inventory

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/nvidia"
)

// Answer is what access(2) has said of each of Files.Paths, in one process. Where a device cgroup
// denies a file, that call gives the same EPERM as open(2), but it does not wake the GPU.
type Answer []error

// Probe returns this process's Answer, on the host under root.
func Probe(root string, paths []string) (answer Answer) {
	for _, path := range paths {
		answer = append(answer, unix.Access(root+path, unix.R_OK|unix.W_OK))
	}
	return answer
}

// Access says which GPUs one process can open.
type Access struct {
	Usable, Denied []int // device numbers
	OtherVendor    bool  // it can open one of Files.Others
	Err            error // why nothing is known
}

// Access returns the access of the process that gave an answer.
func (f Files) Access(answer Answer) (access Access) {
	if len(answer) != len(f.Paths()) {
		return Access{Err: errors.New("the task has ended")}
	}
	for i, device := range f.Devices {
		switch {
		case answer[i] == nil:
			access.Usable = append(access.Usable, device)
		case errors.Is(answer[i], unix.EPERM):
			access.Denied = append(access.Denied, device)
		default:
			return Access{Err: fmt.Errorf("%s: %w", nvidia.Path(device), answer[i])}
		}
	}
	access.OtherVendor = slices.Contains(answer[len(f.Devices):], nil)
	return access
}

// IsRestricted reports whether a device cgroup denies the process any GPU.
func (a Access) IsRestricted() bool { return len(a.Denied) > 0 }

// Union returns what any of the processes can open, and what is denied to any.
func Union(all []Access) (union Access) {
	for _, access := range all {
		union.Usable = append(union.Usable, access.Usable...)
		union.Denied = append(union.Denied, access.Denied...)
		union.OtherVendor = union.OtherVendor || access.OtherVendor
	}
	union.Usable = slices.Compact(slices.Sorted(slices.Values(union.Usable)))
	union.Denied = slices.Compact(slices.Sorted(slices.Values(union.Denied)))
	return union
}

// IsCgroupV1 reports whether this process's device cgroup is one of cgroup v1.
func IsCgroupV1(root string) bool {
	cgroups, _ := os.ReadFile(root + "/proc/self/cgroup")
	return strings.Contains(string(cgroups), ":devices:")
}
