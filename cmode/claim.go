package cmode

import (
	"fmt"
	"slices"

	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// claimGPUs locks a group's GPUs, has the claim admitted, writes it, and settles them. It returns
// their mode, or none if they differ, as they can under a partition's default. It calls workingOn
// with the subject of each error that may follow.
func (n *Node) claimGPUs(req stepRequest, g group, daemons mps.Holds, workingOn func(subject string)) (nvidia.Mode, error) {
	// Every process takes its locks in this order, so none can wait for another in a circle.
	devices := g.gpus.Whole().Devices()
	if req.sharedBy != "" || len(devices) == 0 {
		return req.request.Mode, n.verifyUnchanged(req, g, workingOn)
	}
	ours := claim{Step: req.step, Mode: req.request.Mode, Weak: req.request.Weak, MPS: req.request.MPS}
	var err error
	if ours.Folder, err = req.folder(); err != nil {
		return "", err
	}

	// Lock and examine every GPU before changing any, so that a refusal changes nothing.
	records, gpus := make([]*record, len(devices)), make([]gpuState, len(devices))
	for i, device := range devices {
		workingOn(nvidia.Path(device))
		unlock, err := n.records.lock(device, rundir.Lock)
		if err != nil {
			return "", err
		}
		defer unlock()
		gpu, _ := g.gpus.Find(device)
		if records[i], err = n.loadOrBegin(gpu, req.unfenced); err != nil {
			return "", err
		}
		gpus[i].live, _ = n.steps.split(records[i])
		gpus[i].daemon = daemons.On(device)
	}
	if i, err := admit(ours, gpus, g.overlaps); err != nil {
		workingOn(nvidia.Path(devices[i]))
		return "", err
	}

	var modes []nvidia.Mode
	for i, device := range devices {
		workingOn(nvidia.Path(device))
		// Our own claim keeps the record in sight, so the dead ones can go.
		r := records[i]
		r.Claims = append(slices.DeleteFunc(gpus[i].live, func(c claim) bool { return c.Folder == ours.Folder }), ours)
		r.Confirmed, r.Failure = "", ""
		// Record the claim first. If we die between the write and the change, the next
		// worker finds a claim on an unchanged GPU, which is harmless; the other order
		// loses the change.
		if err := n.writeClaim(device, r, ours); err != nil {
			return "", err
		}
		if err := n.settle(device, r, ours.String()); err != nil {
			return "", err
		}
		modes = append(modes, r.Confirmed)
	}
	if len(slices.Compact(modes)) > 1 {
		return "", nil
	}
	return modes[0], nil
}

// loadOrBegin returns a locked GPU's record, or a new one if it has none that is about this card.
func (n *Node) loadOrBegin(gpu nvidia.GPU, unfenced bool) (*record, error) {
	r, err := n.records.load(gpu.Device)
	if err != nil {
		return nil, err
	}
	isNew := r == nil
	if !isNew {
		if isNew, err = n.dropIfVoid(r, gpu); err != nil {
			return nil, err
		}
	}
	if isNew {
		found, err := n.driver.Mode(gpu.UUID)
		if err != nil {
			return nil, err
		}
		r = &record{Version: rundir.Version, UUID: gpu.UUID, Restore: n.settings.Default.Or(found)}
	}
	if unfenced {
		r.Index = &gpu.Index
	}
	return r, nil
}

// verifyUnchanged handles GPUs that other jobs may share. They must be in the mode already.
func (n *Node) verifyUnchanged(req stepRequest, g group, workingOn func(subject string)) error {
	for _, gpu := range g.gpus.Whole() {
		workingOn(nvidia.Path(gpu.Device))
		mode, err := n.driver.Mode(gpu.UUID)
		if err != nil {
			return err
		}
		if mode != req.request.Mode {
			return fmt.Errorf("other jobs may share it (%s is set), so it stays %s: ask for a whole GPU", req.sharedBy, mode)
		}
	}
	return nil
}
