// Package reconcile brings one GPU to the mode that its record calls for. Nothing else sets a mode.
// It knows nothing of Slurm or of tasks: its callers choose the GPUs.
package reconcile

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
)

// Reconciler works on the GPUs of one node. Any of its calls may hang in the driver while it has a GPU's lock.
type Reconciler struct {
	Store   *claims.Store
	Lookup  *inventory.Lookup
	Cards   func() inventory.Inventory
	Default config.Default
	Log     func(line string) // it gets one line for each change, possibly from several goroutines
}

// Occasion says why a GPU is being put back, and what may be done to it.
type Occasion struct {
	// Resets gives the GPU the node's default, and so also carries out its pending reset.
	Resets bool
	// MayTighten says whether the GPU may become stricter. It is called only if that
	// matters, and never for the mode of a live claim.
	MayTighten func() bool
	// Retests sets the mode of a GPU that refused its last change, even if the GPU has that mode already, to see
	// whether the card works again. A process inside a job must not do that, since the job's user could make it fail.
	Retests bool
}

// Always is a value for Occasion.MayTighten.
func Always() bool { return true }

// Never is a value for Occasion.MayTighten.
func Never() bool { return false }

// Outcome is as much as is known of a GPU after an attempt, also one that has failed.
type Outcome struct {
	Card  nvidia.GPU
	Found nvidia.Mode // before the attempt
	Target
}

// PutBack locks a GPU, decides what its mode should be, and sets that mode.
func (r *Reconciler) PutBack(device int, o Occasion) (Outcome, error) {
	unlock, err := r.Store.Lock(device)
	if err == nil {
		defer unlock()
	} else if !errors.Is(err, unix.ENOSPC) { // if /run has no room for the lock's file, no step can claim the GPU
		return Outcome{}, err
	}
	record, err := r.Store.Load(device)
	if err != nil {
		return Outcome{}, err
	}
	if !r.needsDriver(device, record, o) {
		return Outcome{}, r.finish(device, record, o, Target{})
	}
	card, err := r.Lookup.At(device, r.LikelyIndex(device))
	if err != nil {
		return Outcome{}, err
	}
	if record, err = r.RecordOf(card, record); err != nil {
		return Outcome{}, err
	}
	if card.MIG {
		return Outcome{}, r.finish(device, claims.Record{}, o, Target{})
	}
	return r.settle(card, record, o, nil)
}

// Hold adds a claim to a GPU that the caller has locked, and returns the mode that the GPU then has.
// The record is from RecordOf. With resets, the claim also makes the GPU's pending reset.
func (r *Reconciler) Hold(
	card nvidia.GPU, record claims.Record, claim claims.Claim, resets bool,
) (nvidia.Mode, error) {
	live, _ := r.Store.Split(record)
	// The dead claims can go, since the release of the new claim will restore the GPU.
	record.Claims = append(slices.DeleteFunc(live, func(c claims.Claim) bool { return c.Dir == claim.Dir }), claim)
	if !r.Cards().Own.IsRestricted() {
		record.Index = &card.Index
	}
	outcome, err := r.settle(card, record, Occasion{Resets: resets, MayTighten: Always}, &claim)
	return outcome.Mode, err
}

// needsDriver is false if the record shows that there is nothing of ours to undo.
func (r *Reconciler) needsDriver(device int, record claims.Record, o Occasion) bool {
	live, dead := r.Store.Split(record)
	switch {
	case o.Retests && record.Failure != "", o.Resets && (live != nil || r.DefaultOf(device) != ""):
		return true
	case dead == nil:
		return false
	case live == nil && r.DefaultOf(device) != "":
		return true
	}
	return !hasLeftNothing(record, live, dead)
}

// hasLeftNothing reports whether the ended steps used the mode that the GPU should have next, so that there is nothing
// to undo. Confirmed alone does not show this: if /run was full, that field is out of date.
func hasLeftNothing(record claims.Record, live, dead []claims.Claim) bool {
	next := cmp.Or(claims.ModeOf(live), record.Restore)
	return record.Confirmed == next && !slices.ContainsFunc(dead, func(c claims.Claim) bool { return c.Mode != next })
}

// DefaultOf returns "" for a GPU that goes back to the mode that it had.
func (r *Reconciler) DefaultOf(device int) nvidia.Mode {
	if r.Default == config.Previous || r.Cards().IsUnmanaged(device) {
		return ""
	}
	return nvidia.Mode(r.Default)
}

func (r *Reconciler) target(device int, now nvidia.Mode, record claims.Record, o Occasion) Target {
	live, _ := r.Store.Split(record)
	f := facts{now: now, held: claims.ModeOf(live), restore: record.Restore}
	if o.Resets || record.Restore == "" && r.Store.Pending(device) == nil {
		f.nodeDefault = r.DefaultOf(device)
	}
	f.mayTighten = targetOf(f).Later != "" && o.MayTighten()
	return targetOf(f)
}

// Expect guesses from the record alone what PutBack would find. It is for a driver that does not answer.
func (r *Reconciler) Expect(device int, o Occasion) Outcome {
	record, _ := r.Store.Load(device)
	last := cmp.Or(record.Confirmed, claims.ModeOf(record.Claims))
	o.MayTighten = Always
	return Outcome{Found: last, Target: r.target(device, last, record, o)}
}

// LikelyIndex guesses the driver's index of a GPU, without the driver.
func (r *Reconciler) LikelyIndex(device int) int {
	record, _ := r.Store.Load(device)
	return r.Cards().LikelyIndex(device, cmp.Or(record.Index, r.Store.Pending(device)))
}

// settle brings a locked GPU to its target. newClaim is nil unless the record has just got that claim.
func (r *Reconciler) settle(
	card nvidia.GPU, record claims.Record, o Occasion, newClaim *claims.Claim,
) (Outcome, error) {
	now, err := r.Lookup.Driver.Mode(card.UUID)
	if err != nil {
		return Outcome{}, err
	}
	if newClaim != nil && !r.Store.IsLive(newClaim.Dir) {
		return Outcome{}, errors.New("the step has ended") // no release would come for a claim that we wrote now
	}
	outcome := Outcome{card, now, r.target(card.Device, now, record, o)}
	record.UUID, record.Restore = card.UUID, outcome.Restore

	if outcome.Mode != now || o.Retests && record.Failure != "" {
		// Write first. If we die before the change, the next worker finds a claim on an unchanged GPU, which is
		// harmless. In the other order it would miss the change. A restore goes on even where /run is full.
		record.Confirmed, record.Failure = "", "a change has not finished"
		if err := r.Store.Save(card.Device, record); err != nil && newClaim != nil {
			return outcome, err
		}
		err := r.setMode(card, outcome.Mode)
		if record.Failure = failureOf(err); record.Failure != "" || err != nil && outcome.Mode != now {
			_ = r.Store.Save(card.Device, record) // if this fails, the Save above has recorded a failure
			return outcome, err
		}
		if outcome.Mode != now {
			path := nvidia.Path(card.Device)
			r.Log(fmt.Sprintf("%s: %s (%s): %s -> %s", r.cause(record, newClaim), card.UUID, path, now, outcome.Mode))
		}
	}
	record.Confirmed = outcome.Mode
	if newClaim != nil {
		if err := r.Store.Save(card.Device, record); err != nil {
			return outcome, err
		}
		return outcome, r.clearPending(card.Device, o, outcome.Target)
	}
	return outcome, r.finish(card.Device, record, o, outcome.Target)
}

// setMode is the only caller of the driver's SetMode.
func (r *Reconciler) setMode(card nvidia.GPU, mode nvidia.Mode) error {
	if err := r.Lookup.Driver.SetMode(card.UUID, mode); err != nil {
		return err
	}
	now, err := r.Lookup.Driver.Mode(card.UUID)
	if err == nil && now != mode {
		return fmt.Errorf("the driver accepted the change, but the mode is %s", now)
	}
	return err
}

// failureOf returns what the record keeps of a change's error.
func failureOf(err error) string {
	if err == nil || errors.Is(err, nvidia.ErrNotAllowed) {
		return ""
	}
	return err.Error()
}

// cause starts a change's line in the log.
func (r *Reconciler) cause(record claims.Record, newClaim *claims.Claim) string {
	if newClaim != nil {
		return newClaim.String()
	}
	if _, dead := r.Store.Split(record); dead != nil {
		return "end of " + dead[len(dead)-1].String()
	}
	return "reset"
}

// finish drops the dead claims of a GPU that has reached its target. They stay if the GPU has no live claim and still
// needs a change, since only a dead claim makes an epilog or the GPU's next job look at the GPU.
func (r *Reconciler) finish(device int, record claims.Record, o Occasion, t Target) error {
	live, _ := r.Store.Split(record)
	if live != nil || record.Failure == "" && t.Mode == t.Restore {
		record.Claims = live
	}
	// The mode is right, so a full /run matters only if the record should have gone.
	if err := r.Store.Save(device, record); err != nil && len(record.Claims) == 0 {
		return err
	}
	return r.clearPending(device, o, t)
}

func (r *Reconciler) clearPending(device int, o Occasion, t Target) error {
	if !o.Resets || t.Later != "" {
		return nil
	}
	return r.Store.ClearPending(device)
}
