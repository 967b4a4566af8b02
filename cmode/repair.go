package cmode

import (
	"context"
	"errors"
	"fmt"

	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
)

// selectDue returns those of the wanted GPUs that have a change due.
func (n *Node) selectDue(wanted func(device, index int) bool) (gpus []selected) {
	for device, due := range n.dues.all() {
		if wanted(device, due.Index) {
			gpus = append(gpus, selected{device: device, want: nvidia.Mode(n.settings.Default), due: &due})
		}
	}
	return gpus
}

// selectLeft returns those of the wanted GPUs that have a dead claim, or a change that is due for this job.
func (n *Node) selectLeft(job uint32, own inventory.Access, wanted func(device, index int) bool) (gpus []selected) {
	devices, _ := n.records.devices()
	for _, device := range devices {
		r, _ := n.records.load(device)
		if len(n.deadClaims(device, r)) > 0 && wanted(device, likelyIndex(own, device, r)) {
			gpus = append(gpus, n.selectGPU(device, r))
		}
	}
	if !n.dues.waitFor(job) {
		gpus = append(gpus, n.selectDue(wanted)...)
	}
	return gpus
}

func anyGPU(_, _ int) bool { return true }

// repairBefore is for a step that claims no GPU. It puts back what earlier steps have left on the step's GPUs,
// and makes the changes that are due. It touches the driver only if there is something. It returns an
// error for each device that stays stricter than it should be.
func (n *Node) repairBefore(ctx context.Context, l launch) (tooStrict map[int]error) {
	gpus := n.selectLeft(l.step.Job, l.worker, l.Includes)
	folders := n.daemons.LeftOn(func(gpu nvidia.GPU) bool { return l.Includes(gpu.Device, gpu.Index) })
	if len(gpus) == 0 && len(folders) == 0 {
		return nil
	}

	limit := n.limits.end // and no longer than what is left of the launch's own
	limit.spent = max(limit.work-timed.Left(ctx), 0)
	ctx, stop := limit.start()
	defer stop()
	failures := n.daemons.Repair(folders)
	failures = append(failures, n.startRestoring(gpus)(ctx)...)
	tooStrict = map[int]error{}
	for _, err := range failures {
		n.log(fmt.Sprintf("before %s: %v", l.step, err))
		var failed notRestored
		if !errors.As(err, &failed) {
			continue
		}
		mode := failed.gpu.left
		if read, ok := n.lastRead.Load(failed.gpu.device); ok {
			mode = read.(nvidia.Mode)
		}
		if mode.StricterThan(failed.gpu.want) {
			tooStrict[failed.gpu.device] = fmt.Errorf("an earlier step has left a GPU %s: %w: use another node, and tell your administrator", mode, err)
		}
	}
	return tooStrict
}
