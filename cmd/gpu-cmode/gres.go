package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"gpu_cmode/cmode"
	"gpu_cmode/nvml"
)

// This file compares the GPUs that the kernel, the driver and Slurm each say the node has.

// gpuFiles returns the device file that gres.conf gives each of this node's GPUs, and whether
// Slurm also finds NVIDIA's by itself.
func (s *site) gpuFiles() (files []string, detects bool, err error) {
	if s.conf == nil {
		return nil, true, nil
	}
	gres := s.node.GresConf
	for _, its := range gres.Files {
		files = append(files, mainFile(its))
	}
	if gres.Missing {
		// A dynamic node can be told how to find its GPUs on slurmd's command line.
		return nil, gres.AutoDetect != "" || !s.conf.Node(s.name).Listed, nil
	}
	return files, strings.Contains(gres.AutoDetect, "nv") || strings.Contains(gres.AutoDetect, "full"), gres.Err
}

// mainFile picks NVIDIA's among the files of one GPU, such as /dev/nvidia0 and /dev/dri/card0.
func mainFile(files []string) (chosen string) {
	for _, file := range files {
		target, _ := filepath.EvalSymlinks(file)
		file = cmp.Or(target, file)
		if regexp.MustCompile(`/nvidia\d+$`).MatchString(file) {
			return file
		}
		chosen = cmp.Or(chosen, file)
	}
	return chosen
}

// expected returns how many NVIDIA GPUs, or instances of MIG, Slurm gives this node.
func (h host) expected() int {
	files, _, _ := h.gpuFiles()
	hasNVIDIA, other := h.Vendors()
	if !h.node.Listed || files == nil && other && !hasNVIDIA {
		return 0
	}
	others := slices.DeleteFunc(files, func(file string) bool {
		// A link to /dev/nvidia0 leads nowhere until the driver is up.
		_, missing := os.Stat(file)
		return strings.Contains(file, "nvidia") || missing != nil && !strings.HasPrefix(file, "/dev/dri/")
	})
	return max(h.node.Count("gpu")-len(others), 0)
}

// faultsOf collects the errors of Status or Reset. A host without NVIDIA's GPUs needs no driver.
func (h host) faultsOf(gpus []cmode.Status, err error) (faults []error) {
	if errors.Is(err, nvml.ErrNoDriver) && h.expected() == 0 {
		devices, _ := h.Devices()
		// Where Slurm cannot say, as on a configless node at boot, the PCI bus does.
		if card, _ := h.Vendors(); len(devices) == 0 && (h.node.Listed || !card) {
			return nil
		}
	}
	if err != nil {
		return []error{err}
	}
	for _, gpu := range gpus {
		if gpu.Fault != nil {
			faults = append(faults, gpu.Fault)
		}
	}
	return faults
}

func anyMIG(gpus []cmode.Status) bool {
	return slices.ContainsFunc(gpus, func(gpu cmode.Status) bool { return gpu.MIG })
}

// checkNoneIsMissing returns an error if the driver lacks a GPU that Slurm counts on.
func (h host) checkNoneIsMissing(gpus []cmode.Status) error {
	if expected := h.expected(); len(gpus) < expected && !anyMIG(gpus) {
		return fmt.Errorf("Slurm gives %s %d GPUs, but the driver has %d: look at nvidia-smi and the kernel's log", h.name, expected, len(gpus)) //nolint:staticcheck // a name
	}
	return nil
}

// compareGPUs returns the first disagreement. Where Slurm accepts its files, that is a fault of the site, and drains no node.
func (h host) compareGPUs(gpus []cmode.Status) error {
	if err := h.checkNoneIsMissing(gpus); err != nil {
		return err
	}
	files, detects, err := h.gpuFiles()
	if err != nil {
		return siteFault{fmt.Errorf("cannot read gres.conf: %w", err)}
	}
	var unlisted []string
	for _, gpu := range gpus {
		if gpu.Path == "" {
			continue
		}
		if _, err := os.Stat(gpu.Path); err != nil {
			return fmt.Errorf("the driver has %s, but %s is missing: run nvidia-modprobe -c %d", gpu.UUID, gpu.Path, gpu.Device)
		}
		if !detects && !slices.Contains(files, gpu.Path) {
			unlisted = append(unlisted, gpu.Path)
		}
	}
	switch expected := h.expected(); {
	case unlisted != nil:
		return siteFault{fmt.Errorf("gres.conf leaves out %s on %s: list every GPU with File=", strings.Join(unlisted, ", "), h.name)}
	case h.node.Listed && len(gpus) > expected:
		return siteFault{fmt.Errorf("%s has %d GPUs, but its Gres= gives %d: count them all", h.name, len(gpus), expected)}
	case len(gpus) < expected:
		warn("MIG is on, so the %d GPUs cannot be compared with the %d of Gres=", len(gpus), expected)
	}
	return nil
}
