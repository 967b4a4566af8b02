package cmode

import (
	"context"
	"slices"
	"sync/atomic"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
)

// group is the tasks of a step that have the same GPUs, or that are to have the same MPS daemon.
type group struct {
	tasks    []int
	gpus     nvidia.GPUs
	overlaps bool // another group has some of these GPUs

	// current is the device being worked on. A call that hangs returns no error that could name it.
	current atomic.Pointer[int]
}

func groupsOf(tasks []decide.Task) (groups []*group) {
	for number, task := range tasks {
		if task.Verdict != decide.Claim && task.Verdict != decide.LeaveUnchanged {
			continue
		}
		i := slices.IndexFunc(groups, func(g *group) bool { return slices.Equal(g.gpus, task.GPUs) })
		if i < 0 {
			i, groups = len(groups), append(groups, &group{gpus: task.GPUs})
		}
		groups[i].tasks = append(groups[i].tasks, number)
	}
	for _, g := range groups {
		g.overlaps = slices.ContainsFunc(groups, func(other *group) bool {
			return other != g && len(g.gpus.Among(other.gpus.Devices())) > 0
		})
	}
	return groups
}

// start gives the group its mode and its daemon.
func (g *group) start(ctx context.Context, l *launch) Result {
	paths := nvidia.Paths(g.gpus.Devices())
	if len(paths) == 0 {
		return Result{Got: l.Request, InForce: true} // another vendor's, which are always shared
	}
	daemons, err := l.findDaemons(g)
	if err != nil {
		return Result{Err: decide.CannotSet(paths[0], l.Request, err)}
	}
	result, err := timed.Start(func() (Result, error) {
		if l.Tasks[g.tasks[0]].Verdict == decide.LeaveUnchanged {
			return Result{Got: l.Request}, g.verify(l)
		}
		return g.claim(l, daemons)
	}).Wait(ctx)
	if device := g.current.Load(); err != nil && device != nil {
		return Result{Err: decide.CannotSet(nvidia.Path(*device), l.Request, l.node.blame(*device, err))}
	} else if err != nil {
		return Result{Err: decide.CannotSet(decide.TheGPUs, l.Request, err)}
	}

	result.InForce, result.Paths = result.Got.Mode != "", paths
	if result.Got.MPS {
		result.daemon, result.Notice, err = l.holdDaemon(ctx, g)
		if err != nil {
			return Result{Err: decide.CannotSet(paths[0], l.Request, err), lacksDaemon: true}
		}
	}
	return result
}

// verify is for GPUs that we may not change. They must be in the mode already.
func (g *group) verify(l *launch) error {
	for _, gpu := range g.gpus {
		g.current.Store(&gpu.Device)
		if err := l.Verify(gpu, l.node.lookup.Driver.Mode); err != nil {
			return err
		}
	}
	return nil
}

// claim locks the group's GPUs, has the claim admitted, and sets their modes. The result has no mode
// if the GPUs end up in different ones, as they can for an inherited request.
func (g *group) claim(l *launch, daemons mps.Holds) (result Result, err error) {
	store, reconciler, devices := l.node.Store, l.node.reconciler, g.gpus.Whole().Devices()
	if len(devices) == 0 {
		return Result{Got: config.Request{Mode: nvidia.Shared}}, nil // they are all MIG instances
	}
	ours := claims.Claim{Step: l.step, Mode: l.Mode, MPS: l.MPS}
	if ours.Dir, err = l.dir(); err != nil {
		return result, err
	}

	// Lock and examine every GPU before changing any, so that a refusal changes nothing.
	records, gpus := make([]claims.Record, len(devices)), make([]holders, len(devices))
	for i, device := range devices {
		g.current.Store(&device)
		unlock, err := store.Lock(device)
		if err != nil {
			return result, err
		}
		defer unlock()
		if records[i], err = store.Load(device); err != nil {
			return result, err
		}
		card, _ := g.gpus.Find(device)
		if records[i], err = reconciler.RecordOf(card, records[i]); err != nil {
			return result, err
		}
		gpus[i].live, _ = store.Split(records[i])
		gpus[i].daemon = daemons.On(device)
		result.isFirstHolder = result.isFirstHolder || !gpus[i].keepAwakeFor(ours)
	}
	at, conflict := admit(ours, gpus, g.overlaps)
	if l.Priority != decide.Required {
		ours.Inherited, ours.MPS = true, ours.MPS && conflict == nil
	} else if conflict != nil {
		g.current.Store(&devices[at])
		return result, conflict
	}

	modes := make([]nvidia.Mode, len(devices))
	for i, device := range devices {
		g.current.Store(&device)
		card, _ := g.gpus.Find(device)
		if modes[i], err = reconciler.Hold(card, records[i], ours, l.resets(device)); err != nil {
			return result, err
		}
	}
	if len(slices.Compact(modes)) == 1 {
		result.Got = config.Request{Mode: modes[0], MPS: ours.MPS && modes[0] == nvidia.Exclusive}
	}
	return result, nil
}
