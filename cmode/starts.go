package cmode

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

func (n *Node) failedStartsPath(device int) string { return n.dir.File(fmt.Sprint("failed", device)) }

// countStart needs the GPUs' daemon locks. No step fails for the sake of the count.
func (n *Node) countStart(devices []int, job uint32, worked bool) {
	for _, device := range devices {
		var earlier failedStarts
		found, err := rundir.Read(n.failedStartsPath(device), &earlier)
		if worked && found {
			_ = n.remove(n.failedStartsPath(device))
		} else if !worked && err == nil {
			_ = n.write(n.failedStartsPath(device), &failedStarts{rundir.Version, earlier.Count + 1, job})
		}
	}
}

// mpsWarning returns what the administrator should know of MPS on a GPU, or "".
func (n *Node) mpsWarning(device int) string {
	var failed failedStarts
	if _, err := rundir.Read(n.failedStartsPath(device), &failed); err != nil {
		return err.Error() + ": remove it"
	}
	if failed.Count < 2 {
		return ""
	}
	return fmt.Sprintf("the last %d MPS daemons did not start, the latest for job %d: see slurmd's log, and try a job with mps", failed.Count, failed.Job)
}
