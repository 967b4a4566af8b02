package main

import (
	"fmt"
	"slices"
)

func reset(o options) []error {
	h, err := openHost(o)
	if err != nil {
		return []error{err}
	}
	running := func() []uint32 { return runningJobs(h.name) }
	if h.allowsNoMode {
		fmt.Println(h.name, "allows no mode, so its GPUs get no default")
		return h.ResetRecorded(running)
	}
	h.findCards()
	faults := slices.DeleteFunc(h.Reset(h.cards, running), h.needsNoDriver)
	// At boot, some GPUs may be there before the others.
	if missing := h.checkNoneIsMissing(); h.cards.DriverErr == nil && missing != nil {
		faults = append(faults, missing)
	}
	return faults
}
