package main

import (
	"errors"
	"fmt"
	"slices"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/nvml"
)

// This file finds the GPUs that Slurm counts on, and that the driver or /dev lacks.

// needsNoDriver reports whether err only says that a host without NVIDIA's GPUs has no driver for them.
func (h host) needsNoDriver(err error) bool {
	// Where Slurm cannot say, as on a configless node at boot, the PCI bus does.
	hasNone := len(h.cards.Files.Devices) == 0 && (h.node.Listed || !h.cards.Files.HasNVIDIA)
	return errors.Is(err, nvml.ErrNoDriver) && h.cards.Gres.NVIDIA == 0 && hasNone
}

// faultsOf collects the errors of Status.
func (h host) faultsOf(gpus []cmode.Status, err error) (faults []error) {
	if err != nil && !h.needsNoDriver(err) {
		return []error{err}
	}
	for _, gpu := range gpus {
		if gpu.Fault != nil {
			faults = append(faults, gpu.Fault)
		}
	}
	return faults
}

// checkNoneIsMissing returns an error if the driver lacks a GPU that Slurm counts on.
func (h host) checkNoneIsMissing() error {
	if mismatch := h.cards.Mismatch(); mismatch.HasTooFew() {
		//nolint:staticcheck // it starts with a name
		return fmt.Errorf("Slurm gives %s %d GPUs, but the driver has %d: look at nvidia-smi and the kernel's log",
			h.name, mismatch.Counted, mismatch.Present)
	}
	return nil
}

// checkFiles is checkNoneIsMissing for /dev too.
func (h host) checkFiles() error {
	for _, gpu := range h.cards.GPUs {
		if gpu.Err == nil && !h.cards.IsUnmanaged(gpu.Device) && !slices.Contains(h.cards.Files.Devices, gpu.Device) {
			const format = "the driver has %s, but %s is missing: run nvidia-modprobe -c %d"
			return fmt.Errorf(format, gpu.UUID, nvidia.Path(gpu.Device), gpu.Device)
		}
	}
	return h.checkNoneIsMissing()
}
