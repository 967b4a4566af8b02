package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/nvml"
)

// This file finds the GPUs that Slurm counts on, and that the driver or /dev lacks.

// detectsNVIDIA reports whether Slurm finds the cards by itself. A dynamic node can be told so on slurmd's command line.
func detectsNVIDIA(node slurmconf.Node) bool {
	gres := node.GresConf
	return strings.Contains(gres.AutoDetect, "nv") || strings.Contains(gres.AutoDetect, "full") || gres.Missing && node.Dynamic
}

// expected returns how many NVIDIA GPUs, or instances of MIG, Slurm gives this node.
func (s *site) expected() int {
	files, _ := fence.ListFiles("")
	named := s.node.GresConf.Files
	if !s.node.Listed || named == nil && len(files.Others) > 0 && !fence.HasNVIDIA("", files) {
		return 0
	}
	count := s.node.Count("gpu")
	for i, device := range files.Cards("", s.node).OfSlurm {
		// A link to /dev/nvidia0 leads nowhere until the driver is up.
		mayCome := slices.ContainsFunc(named[i], func(file string) bool {
			_, missing := os.Stat(file)
			return strings.Contains(file, "nvidia") || missing != nil && !strings.HasPrefix(file, "/dev/dri/")
		})
		if device == fence.NoCard && !mayCome {
			count--
		}
	}
	return max(count, 0)
}

// faultsOf collects the errors of Status or Reset. A host without NVIDIA's GPUs needs no driver.
func (s *site) faultsOf(gpus []cmode.Status, err error) (faults []error) {
	if errors.Is(err, nvml.ErrNoDriver) && s.expected() == 0 {
		// Where Slurm cannot say, as on a configless node at boot, the PCI bus does.
		if files, _ := fence.ListFiles(""); len(files.Devices) == 0 && (s.node.Listed || !fence.HasNVIDIA("", files)) {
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

// checkNoneIsMissing returns an error if the driver lacks a GPU that Slurm counts on. Under MIG, Slurm counts instances.
func (s *site) checkNoneIsMissing(gpus []cmode.Status) error {
	gpus = slices.DeleteFunc(slices.Clone(gpus), func(gpu cmode.Status) bool { return gpu.Spare })
	if expected := s.expected(); len(gpus) < expected && !slices.ContainsFunc(gpus, func(gpu cmode.Status) bool { return gpu.MIG }) {
		return fmt.Errorf("Slurm gives %s %d GPUs, but the driver has %d: look at nvidia-smi and the kernel's log", s.name, expected, len(gpus)) //nolint:staticcheck // a name
	}
	return nil
}

// checkFiles is checkNoneIsMissing for /dev too.
func (s *site) checkFiles(gpus []cmode.Status) error {
	for _, gpu := range gpus {
		if _, err := os.Stat(gpu.Path); err != nil && gpu.Path != "" && !gpu.Spare {
			return fmt.Errorf("the driver has %s, but %s is missing: run nvidia-modprobe -c %d", gpu.UUID, gpu.Path, gpu.Device)
		}
	}
	return s.checkNoneIsMissing(gpus)
}
