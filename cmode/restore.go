package cmode

import (
	"context"
	"errors"
	"fmt"
	"os"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// selected is a GPU that Release, EndJob or the repair before a step wants put back.
type selected struct {
	device int
	want   nvidia.Mode // the mode that it should have had when it was selected
	left   nvidia.Mode // the mode that its claims, dead and live, last gave it
	due    *dueChange  // not nil if the GPU is to get a postponed reset
	ifFree bool        // if another process has the GPU's lock, leave the work to that process
}

func (n *Node) selectGPU(device int, r *record) selected {
	live, _ := n.steps.split(r)
	return selected{device: device, want: r.wanted(live), left: r.wanted(r.Claims)}
}

// restore puts back a GPU that has a dead claim. It is the function behind promise 3.
func (n *Node) restore(gpu selected) error {
	if gpu.due != nil {
		return n.makeDueChange(gpu.device, *gpu.due)
	}
	r, unlock, err := n.lockRecord(gpu.device, gpu.ifFree)
	if errors.Is(err, rundir.ErrBusy) {
		return nil
	}
	defer unlock()
	if known, ok := n.steps.memory.endingGPUs()[gpu.device]; ok && !r.mentions(known.ours.Folder) {
		r = known.merge(r)
		r.noFile = err != nil
		n.recordAgain(gpu.device, r, known.ours)
	} else if err != nil {
		return err
	}
	if _, dead := n.steps.split(r); len(dead) == 0 {
		return nil // another process has been here first
	}
	return n.putBack(gpu.device, r)
}

// putBack settles a locked GPU. If its record is void, the card that is there now gets the node's default.
func (n *Node) putBack(device int, r *record) error {
	var card nvidia.GPU
	var void bool
	err := n.attempt(device, r, func() (err error) {
		card, err = n.lookup.At(device, n.guessIndex(device, r))
		if err != nil {
			return err
		}
		void, err = n.dropIfVoid(r, card)
		return err
	})
	switch {
	case err != nil:
		return err
	case void && (card.MIG || n.settings.Default == config.Previous):
		r.Claims = nil
		return n.records.store(device, r)
	case void:
		// The dead claims stay until the change has worked, so that an epilog would try again.
		r.UUID, r.Restore, r.Index = card.UUID, nvidia.Mode(n.settings.Default), nil
	}
	return n.settle(device, r, "reset")
}

// lockRecord locks a GPU, and returns its record if it has one. Call unlock even after an error.
func (n *Node) lockRecord(device int, ifFree bool) (r *record, unlock func(), err error) {
	lock := rundir.Lock
	if ifFree {
		lock = rundir.TryLock
	}
	if err = n.dir.Create(); err == nil {
		unlock, err = n.records.lock(device, lock)
	}
	if err != nil {
		return nil, func() {}, err
	}
	r, err = n.records.load(device)
	return r, unlock, err
}

// recordAgain writes the record and the step's directory again. If this restore fails, a later worker needs both.
func (n *Node) recordAgain(device int, r *record, ours claim) {
	n.log(fmt.Sprintf("end of %s: %s has no record of its claim on %s: restoring from memory", ours, n.dir, nvidia.Path(device)))
	if !r.noFile {
		_ = os.Mkdir(n.dir.Step(ours.Folder), 0o700) // it may still be there
		_ = n.records.store(device, r)               // a restore needs no room in /run
	}
}

// notRestored is an error of startRestoring.
type notRestored struct {
	error
	gpu selected
}

func (e notRestored) Unwrap() error { return e.error }

// startRestoring works on all the GPUs at once, so that one that hangs holds up no other.
func (n *Node) startRestoring(gpus []selected) (wait func(context.Context) []error) {
	calls := make([]*timed.Call[any], len(gpus))
	for i, gpu := range gpus {
		calls[i] = timed.Start(func() (any, error) { return nil, n.restore(gpu) })
	}
	return func(ctx context.Context) (failures []error) {
		for i, gpu := range gpus {
			if _, err := calls[i].Wait(ctx); err != nil {
				path := nvidia.Path(gpu.device)
				err = fmt.Errorf("cannot restore %s to %s: %w", path, gpu.want, n.records.blame(path, err))
				failures = append(failures, notRestored{err, gpu})
			}
		}
		n.sweep()
		return failures
	}
}
