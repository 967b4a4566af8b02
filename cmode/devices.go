package cmode

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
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

func (n *Node) devices() ([]int, error) { return numbered(n.dev, "nvidia") }

// usable asks the kernel which GPUs this process's cgroup lets it use. access() gives the
// same EPERM as open(), and does not wake the GPU.
func (n *Node) usable() (devices []int, fenced bool, err error) {
	all, err := n.devices()
	if err != nil {
		return nil, false, err
	}
	for _, device := range all {
		switch err := n.access(filepath.Join(n.dev, "nvidia"+strconv.Itoa(device)), unix.R_OK|unix.W_OK); {
		case err == nil:
			devices = append(devices, device)
		case errors.Is(err, unix.EPERM):
			fenced = true
		default:
			return nil, false, fmt.Errorf("%s: %w", devicePath(device), err)
		}
	}
	return devices, fenced, nil
}

// selection is the GPUs of one task.
type selection struct {
	devices []int
	// unfenced says that only Slurm's list vouches for them. With MIG on anywhere, that
	// list counts instances, and says nothing about GPUs.
	unfenced bool
}

// errMIG stands for a selection that MIG makes impossible.
var errMIG = errors.New("MIG is on, and no device fence shows which GPUs are this job's")

// choose works out which GPUs the calling task's CUDA programs will use.
func (c *claiming) choose(grant Grant) (selection, error) {
	positions, err := parseList(grant.list)
	if err != nil {
		return selection{}, err
	}
	devices, fenced, err := c.usable()
	switch {
	case err != nil:
		return selection{}, err
	case len(devices) == 0:
		return selection{}, errors.New("the task can use no /dev/nvidiaN: is the NVIDIA driver loaded?")
	case len(devices) <= len(positions):
		return selection{devices, !fenced}, nil
	case fenced:
		return selection{}, fmt.Errorf("the task can use %s, but Slurm gave the step %d of them: gres.conf must list every GPU of the node",
			strings.Join(paths(devices), ", "), len(positions))
	}

	c.at("GPU " + grant.list)
	gpus, err := c.listing()
	if err != nil {
		return selection{}, err
	}
	if gpus.anyMIG() {
		return selection{}, errMIG
	}
	devices = nil
	for _, index := range positions {
		if index >= len(gpus) {
			return selection{}, fmt.Errorf("the driver lists only %d GPUs", len(gpus))
		}
		if gpus[index].err != nil {
			return selection{}, gpus[index].err
		}
		devices = append(devices, gpus[index].Device)
	}
	slices.Sort(devices)
	return selection{devices, true}, nil
}

func (l listing) anyMIG() bool {
	for _, gpu := range l {
		if gpu.err == nil && gpu.MIG {
			return true
		}
	}
	return false
}
