// Package inventory says which cards a node has, and which of them are Slurm's. The answer does not
// depend on any step. A launch and each command work it out once, from slurm.conf, gres.conf, /dev and the driver.
package inventory

import (
	"slices"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

// Inventory is a node's cards, as one process finds them.
type Inventory struct {
	Slurm slurmconf.Node
	Files Files
	Own   Access // this process's. The driver hides the cards that are denied to it.
	Gres  Gres

	// The driver is slow to start, so these are empty until WithDriver.
	GPUs        nvidia.GPUs
	DriverErr   error
	AskedDriver bool
}

// Read looks at the host under root, but does not ask its driver. Outside tests, probe is Probe.
func Read(root string, slurm slurmconf.Node, probe func(root string, paths []string) Answer) Inventory {
	files := ListFiles(root)
	own := files.Access(probe(root, files.Paths()))
	return Inventory{Slurm: slurm, Files: files, Own: own, Gres: readGres(root, slurm, files)}
}

// WithDriver adds the driver's list, or the reason why there is none.
func (inv Inventory) WithDriver(gpus nvidia.GPUs, err error) Inventory {
	inv.GPUs, inv.DriverErr, inv.AskedDriver = gpus, err, true
	return inv
}

// IsUnmanaged reports whether the site has left a device out of gres.conf on purpose, as one for the display.
func (inv Inventory) IsUnmanaged(device int) bool {
	return inv.Gres.NamesAll && !slices.Contains(inv.Gres.Devices, device)
}

// Managed returns those of the devices that are Slurm's, or may be.
func (inv Inventory) Managed(devices []int) []int {
	return slices.DeleteFunc(slices.Clone(devices), inv.IsUnmanaged)
}

// Unmanaged returns the other devices. Some of them may have no card.
func (inv Inventory) Unmanaged(devices []int) []int {
	return slices.DeleteFunc(slices.Clone(devices), func(device int) bool { return !inv.IsUnmanaged(device) })
}

// Counted returns how many GPUs the node's Gres= counts, or 0 if that is not known.
func (inv Inventory) Counted() int {
	if !inv.Slurm.Listed {
		return 0
	}
	return inv.Slurm.Count("gpu")
}

// Mismatch says that the node has more or fewer cards than Slurm counts on.
type Mismatch struct {
	Present, Counted int
}

// HasTooMany reports whether the node has a card that Slurm does not know, and so keeps no job from. m may be nil.
func (m *Mismatch) HasTooMany() bool { return m != nil && m.Present > m.Counted }

// HasTooFew reports whether one of Slurm's cards has gone. m may be nil.
func (m *Mismatch) HasTooFew() bool { return m != nil && m.Present < m.Counted }

// Mismatch compares the driver's list with Gres=. It returns nil if they agree, or if they
// cannot be compared: under MIG, Gres= counts instances.
func (inv Inventory) Mismatch() *Mismatch {
	if inv.Counted() == 0 || len(inv.GPUs.WithMIG()) > 0 {
		return nil
	}
	// The driver does not say which device a failed GPU has, and can list a card before its file exists.
	withFile, named := inv.GPUs.Count(inv.Managed(inv.Own.Usable)), len(inv.Managed(inv.GPUs.Whole().Devices()))
	present := len(inv.Own.Denied) + max(withFile, named)
	switch {
	case present > inv.Counted():
		return &Mismatch{present, inv.Counted()}
	case present < inv.Gres.NVIDIA:
		return &Mismatch{present, inv.Gres.NVIDIA}
	}
	return nil
}

// SlurmsDevices returns the device of each GPU that Slurm assigns to jobs, or NoCard.
// Slurm drops the GPUs that Gres= does not count.
func (inv Inventory) SlurmsDevices() []int {
	devices := inv.Gres.Devices
	if !inv.Gres.NamesAll && inv.Slurm.DetectsNVIDIA() {
		devices = inv.GPUs.Devices()
	}
	if inv.Slurm.Listed {
		devices = devices[:min(len(devices), inv.Counted())]
	}
	return devices
}

// LikelyIndex guesses the driver's index of a device, without the driver. outside is the device's
// index as a process outside any device cgroup has seen it, or nil.
func (inv Inventory) LikelyIndex(device int, outside *int) int {
	if outside != nil && !inv.Own.IsRestricted() {
		return *outside
	}
	return slices.Index(inv.Own.Usable, device)
}
