package mps

import (
	"fmt"

	"gpu_cmode/internal/rundir"
)

// failedStarts counts the MPS daemons that have failed to start on a GPU since one last worked.
// It serves only a warning of gpu-cmode check.
type failedStarts struct {
	Version int    `json:"version"`
	Count   int    `json:"count"`
	Job     uint32 `json:"job"` // the last
}

// Valid implements rundir.Content.
func (f *failedStarts) Valid() bool { return f.Count > 0 }

func (k *Keeper) failedStartsPath(device int) string { return k.Dir.File(fmt.Sprint("failed", device)) }

// countStart needs the GPUs' startLock. No step fails for the sake of the count.
func (k *Keeper) countStart(d Daemon, worked bool) {
	for _, device := range d.Devices() {
		var earlier failedStarts
		found, err := rundir.Read(k.failedStartsPath(device), &earlier)
		if worked && found {
			_ = rundir.Remove(k.failedStartsPath(device))
		} else if !worked && err == nil {
			_ = rundir.Write(k.failedStartsPath(device), &failedStarts{rundir.Version, earlier.Count + 1, d.Job()})
		}
	}
}
