package cmode

import (
	"slices"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// claimGPUs locks a group's GPUs, has the claim admitted, writes it, and settles them. It returns
// what they have got: no mode if they differ, as they can for a claim that yields. It calls workingOn
// with the subject of each error that may follow.
func (n *Node) claimGPUs(l launch, g group, daemons mps.Holds, workingOn func(subject string)) (got config.Request, err error) {
	// Every process takes its locks in this order, so none can wait for another in a circle.
	devices := g.gpus.Whole().Devices()
	if len(devices) == 0 {
		return config.Request{Mode: nvidia.Shared}, nil // they are all MIG instances
	}
	ours := claim{Step: l.step, Mode: l.Mode, MPS: l.MPS}
	if ours.Folder, err = l.folder(); err != nil {
		return got, err
	}

	// Lock and examine every GPU before changing any, so that a refusal changes nothing.
	records, gpus := make([]*record, len(devices)), make([]gpuState, len(devices))
	for i, device := range devices {
		workingOn(nvidia.Path(device))
		unlock, err := n.records.lock(device, rundir.Lock)
		if err != nil {
			return got, err
		}
		defer unlock()
		gpu, _ := g.gpus.Find(device)
		if records[i], err = n.loadOrBegin(gpu, l); err != nil {
			return got, err
		}
		gpus[i].live, _ = n.steps.split(records[i])
		gpus[i].daemon = daemons.On(device)
	}
	at, conflict := admit(ours, gpus, g.overlaps)
	if l.Priority != decide.Required {
		ours.Weak, ours.MPS = true, ours.MPS && conflict == nil
	} else if conflict != nil {
		workingOn(nvidia.Path(devices[at]))
		return got, conflict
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
			return got, err
		}
		if !n.dues.waitFor(l.step.Job) {
			_ = rundir.Remove(n.dues.path(device)) // the record has the default now
		}
		if err := n.settle(device, r, ours.String()); err != nil {
			return got, err
		}
		modes = append(modes, r.Confirmed)
	}
	if len(slices.Compact(modes)) > 1 {
		return got, nil
	}
	return config.Request{Mode: modes[0], MPS: ours.MPS && modes[0] == nvidia.Exclusive}, nil
}

// loadOrBegin returns a locked GPU's record, or a new one if it has none that is about this card.
func (n *Node) loadOrBegin(gpu nvidia.GPU, l launch) (*record, error) {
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
		if n.dues.has(gpu.Device) {
			r.Restore = found
		}
	}
	if n.dues.has(gpu.Device) && !n.dues.waitFor(l.step.Job) {
		r.Restore = n.settings.Default.Or(r.Restore)
	}
	if !l.worker.IsRestricted() {
		r.Index = &gpu.Index
	}
	return r, nil
}

// jobHolds reports whether another step of the job holds each of a task's GPUs in the requested mode.
// It needs no driver, so a user can still get a shell in a job that has lost a GPU.
func (n *Node) jobHolds(l launch, task decide.Task) bool {
	isJobs := func(c claim) bool { return c.Job == l.step.Job && c.ID != l.step.ID && c.request() == l.Request }
	held := 0
	for _, device := range task.Usable {
		r, _ := n.records.load(device)
		live, _ := n.steps.split(r)
		_, neededChange := n.lastRead.Load(device)
		// A dead claim counts for the mode, since its restore may have failed.
		if slices.ContainsFunc(live, isJobs) && !neededChange && r.wanted(r.Claims) == l.Mode && l.Includes(device, likelyIndex(l.worker, device, r)) {
			held++
		}
	}
	return held > 0 && held >= min(len(task.Usable), len(l.Numbers())) && n.dir.Check() == nil
}

// verifyUnchanged handles GPUs that we may not change. They must be in the mode already.
func (n *Node) verifyUnchanged(l launch, g group, workingOn func(subject string)) error {
	for _, gpu := range g.gpus {
		workingOn(nvidia.Path(gpu.Device))
		if err := l.Verify(gpu, n.driver.Mode); err != nil {
			return err
		}
	}
	return nil
}
