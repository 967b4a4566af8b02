// Package nvidia has the words that all other packages share: a GPU, its compute mode, and the driver.
package nvidia

import (
	"errors"
	"fmt"
	"slices"
)

// Mode is a compute mode, by the name that users know it by. Empty means none.
type Mode string

// The compute modes.
const (
	Shared     Mode = "shared"
	Exclusive  Mode = "exclusive"
	Prohibited Mode = "prohibited"
)

// Valid reports whether it is one of the three.
func (m Mode) Valid() bool { return m == Shared || m == Exclusive || m == Prohibited }

// StricterThan reports whether m lets fewer processes use a GPU than other does.
func (m Mode) StricterThan(other Mode) bool {
	leastStrictFirst := []Mode{Shared, Exclusive, Prohibited}
	return other.Valid() && slices.Index(leastStrictFirst, m) > slices.Index(leastStrictFirst, other)
}

// Driver is what the rules need of NVML. It starts at its first call, which may take
// seconds, and any call may never return. It must be safe for concurrent use.
type Driver interface {
	// Count returns how many indices there are. GPUs that a device cgroup denies may or may not be among them.
	Count() (int, error)
	// Describe returns the GPU at an index, or ErrDenied.
	Describe(index int) (GPU, error)
	// Mode and SetMode are for a GPU that Describe has returned.
	Mode(uuid string) (Mode, error)
	SetMode(uuid string, mode Mode) error
}

// ErrDenied is a Driver's answer for a GPU that the caller's cgroup may not use.
var ErrDenied = errors.New("the GPU is denied to this process")

// ErrNotAllowed is in the error of SetMode if the card has no compute modes, or the caller may not set them.
// Neither is a fault of the card.
var ErrNotAllowed = errors.New("the mode may not be set")

// ErrNoSuchGPU says that a device file or a record has no GPU behind it.
var ErrNoSuchGPU = errors.New("the driver lists no such GPU")

// Path returns the file of a device.
func Path(device int) string { return fmt.Sprintf("/dev/nvidia%d", device) }

// Paths returns the file of each device.
func Paths(devices []int) (paths []string) {
	for _, device := range devices {
		paths = append(paths, Path(device))
	}
	return paths
}
