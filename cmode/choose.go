package cmode

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// noMode says why a task's GPUs have no compute mode to set. The task runs all the same.
type noMode string

func (e noMode) Error() string { return string(e) }

const (
	errUnfencedMIG   noMode = "MIG is on, and no device fence shows which GPUs are this job's"
	errOtherVendor   noMode = "the GPUs are not NVIDIA's"
	errUnfencedMixed noMode = "the node has GPUs of several vendors, and no device fence shows which are this job's"
)

var errNoDevice = errors.New("the task can use no /dev/nvidiaN: is the NVIDIA driver loaded?")

// choose works out which GPUs each task's CUDA programs will use, or why it must not run.
// An error that it returns holds for all the tasks.
func (l *launching) choose(ctx context.Context) error {
	positions, err := parseList(l.Grant.list)
	if err != nil {
		return err
	}
	if len(l.union.usable) == 0 {
		return l.withoutNVIDIA(l.union)
	}
	l.unfenced = !l.own.fenced() && !l.union.fenced()
	if l.unfenced && len(l.union.usable) > len(positions) {
		l.subject = "GPU " + l.Grant.list
	} else {
		l.subject = ""
	}
	if l.gpus, err = l.list(ctx); err != nil {
		return err
	}

	slurm, configured := l.settings.slurm, 0
	if slurm.Listed {
		configured = slurm.Count("gpu")
	}
	// Under MIG, Gres= counts instances.
	present, counted := l.count(l.own.usable)+len(l.own.denied), configured > 0 && !l.gpus.anyMIG()
	if counted && present > configured {
		l.subject = theGPUs
		return fmt.Errorf("the node has %d GPUs, but Slurm knows %d: gres.conf must list every GPU of the node, and Gres= must count them", present, configured)
	}
	// Slurm fences only the GPUs that it knows, so any other is open to every task.
	open := l.union.usable
	if !counted && l.inStepsFence(l.Step) {
		open = l.own.usable
	}
	fits := l.count(open)+max(l.Grant.instances-len(l.underMIG(open)), 0) <= len(positions)

	switch {
	case l.unfenced && l.gpus.anyMIG() && (!slurm.Constrained || !fits && configured > len(positions)):
		return errUnfencedMIG
	case l.unfenced && !slurm.Constrained && l.own.otherVendor && configured > len(l.own.usable):
		return errUnfencedMixed
	case fits:
		l.unfenced = l.unfenced && !slurm.Constrained
		l.chooseByFence(len(positions))
		return nil
	case l.unfenced && (counted || !slurm.Constrained):
		return l.chooseByIndex(positions)
	}
	l.subject = theGPUs
	return fmt.Errorf("the step can use %s, but Slurm gave it %d of them: gres.conf must list every GPU of the node",
		strings.Join(paths(open), ", "), len(positions))
}

// count returns how many of the device files have a GPU behind them, working or lost.
func (l *launching) count(devices []int) int {
	return min(len(l.known(devices))+len(l.gpus.troubles()), len(devices))
}

// known returns those of the devices that the driver has described, in its order.
func (l *launching) known(devices []int) listing {
	return slices.DeleteFunc(slices.Clone(l.gpus), func(gpu listed) bool {
		return gpu.err != nil || !slices.Contains(devices, gpu.Device)
	})
}

func (l *launching) underMIG(devices []int) listing {
	return slices.DeleteFunc(l.known(devices), func(gpu listed) bool { return !gpu.MIG })
}

// withoutNVIDIA judges a task that can use no NVIDIA GPU. A node whose NVIDIA driver is
// broken may have /dev/dri too, for its display.
func (l *launching) withoutNVIDIA(f fence) error {
	if nvidia, _ := l.Vendors(); f.otherVendor && (f.fenced() || !nvidia) {
		return errOtherVendor
	}
	return errNoDevice
}

// chooseByFence gives each task the GPUs that it can use.
func (l *launching) chooseByFence(granted int) {
	// A file that the driver does not know is a spare, unless a GPU is in trouble or gone.
	var missing error
	if troubles := l.gpus.troubles(); len(troubles) > 0 {
		missing = troubles[0]
	} else if l.count(l.own.usable) < granted && !l.gpus.anyMIG() {
		missing = errNoSuchGPU
	}
	for _, t := range l.tasks {
		t.gpus = l.known(t.usable)
		unknown := slices.IndexFunc(t.usable, func(device int) bool { _, ok := t.gpus.find(device); return !ok })
		switch {
		case unknown >= 0 && missing != nil:
			l.fail(t, devicePath(t.usable[unknown]), missing)
		case unknown >= 0 && len(t.gpus) == 0:
			l.fail(t, devicePath(t.usable[unknown]), errNoSuchGPU)
		case len(t.gpus) == 0:
			l.fail(t, theGPUs, l.withoutNVIDIA(t.fence))
		}
	}
}

// chooseByIndex reads Slurm's list as CUDA will on a node without a fence.
func (l *launching) chooseByIndex(positions []int) error {
	var gpus listing
	for _, index := range slices.Sorted(slices.Values(positions)) {
		if index >= len(l.gpus) {
			return fmt.Errorf("the driver lists only %d GPUs", len(l.gpus))
		}
		if err := l.gpus[index].err; err != nil {
			return err
		}
		gpus = append(gpus, l.gpus[index])
	}
	for _, t := range l.tasks {
		t.gpus = gpus
	}
	l.seesOthers = true
	return nil
}
