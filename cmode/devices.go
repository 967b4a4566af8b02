package cmode

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxList is less than what the hook passes on of a variable, so that a list which it
// had to cut is never taken for a whole one.
const maxList = 1000

// parseList reads Slurm's list of GPUs, such as "0,2,3".
func parseList(text string) ([]int, error) {
	var positions []int
	for field := range strings.SplitSeq(text, ",") {
		n, err := strconv.ParseUint(field, 10, 16)
		if err != nil || len(text) > maxList || slices.Contains(positions, int(n)) {
			return nil, fmt.Errorf("cannot read Slurm's list of GPUs, %s", quote(text))
		}
		positions = append(positions, int(n))
	}
	return positions, nil
}

// Devices returns the path of each /dev/nvidiaN.
func (n *Node) Devices() ([]string, error) {
	devices, err := n.devices()
	return paths(devices), err
}

func paths(devices []int) []string {
	var paths []string
	for _, device := range devices {
		paths = append(paths, devicePath(device))
	}
	return paths
}

// numbered returns, in order, the N of each entry of dir that is named prefix+N.
func numbered(dir, prefix string) ([]int, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var numbers []int
	for _, entry := range entries {
		digits, ok := strings.CutPrefix(entry.Name(), prefix)
		if n, err := strconv.Atoi(digits); ok && err == nil && n >= 0 && strconv.Itoa(n) == digits {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers, nil
}

func (n *Node) devices() ([]int, error) { return numbered(n.root+"/dev", "nvidia") }

// otherVendors returns the device files that GPUs of other vendors are used through.
func (n *Node) otherVendors() []string {
	var found []string
	for _, pattern := range []string{"kfd", "dri/renderD*"} {
		matches, _ := fs.Glob(os.DirFS(n.root+"/dev"), pattern)
		for _, match := range matches {
			found = append(found, "/dev/"+match)
		}
	}
	return found
}

// fence is the kernel's answer to which GPUs one process may use.
type fence struct {
	usable, denied []int
	otherVendor    bool // it may use a file of otherVendors
}

func (f fence) fenced() bool { return len(f.denied) > 0 }

// gpuFiles is what there is to probe in /dev.
type gpuFiles struct {
	devices []int
	paths   []string // of the devices, and then of otherVendors
}

func (n *Node) gpuFiles() (gpuFiles, error) {
	devices, err := n.devices()
	return gpuFiles{devices, append(paths(devices), n.otherVendors()...)}, err
}

// probe asks the kernel, through a task or, given nil, in this process. access() gives the
// same EPERM as open(), and does not wake the GPU.
func (n *Node) probe(files gpuFiles, access func(paths []string) ([]error, error)) (f fence, err error) {
	var answers []error
	if access == nil {
		for _, path := range files.paths {
			answers = append(answers, n.access(n.root+path, unix.R_OK|unix.W_OK))
		}
	} else if answers, err = access(files.paths); err != nil {
		return f, err
	}
	for i, answer := range answers {
		switch {
		case i >= len(files.devices):
			f.otherVendor = f.otherVendor || answer == nil
		case answer == nil:
			f.usable = append(f.usable, files.devices[i])
		case errors.Is(answer, unix.EPERM):
			f.denied = append(f.denied, files.devices[i])
		default:
			return f, fmt.Errorf("%s: %w", files.paths[i], answer)
		}
	}
	return f, nil
}

// Vendors says whose GPUs the kernel sees, with or without NVIDIA's driver.
func (n *Node) Vendors() (nvidia, other bool) {
	devices, _ := n.devices()
	nvidia = len(devices) > 0
	cards, _ := os.ReadDir(n.root + "/sys/bus/pci/devices")
	for _, card := range cards {
		dir := n.root + "/sys/bus/pci/devices/" + card.Name()
		vendor, _ := os.ReadFile(dir + "/vendor")
		class, _ := os.ReadFile(dir + "/class")
		nvidia = nvidia || string(vendor) == "0x10de\n" && strings.HasPrefix(string(class), "0x03")
	}
	return nvidia, len(n.otherVendors()) > 0
}

// inStepsFence reports whether this process has the step's own fence. In a numbered step
// on cgroup v2 it has the job's.
func (n *Node) inStepsFence(step Step) bool {
	cgroups, _ := os.ReadFile(n.root + "/proc/self/cgroup")
	return step.depth() < 2 || strings.Contains(string(cgroups), ":devices:")
}
