package mps

import (
	"cmp"
	"fmt"
	"slices"

	"gpu_cmode/internal/rundir"
)

// Valid implements rundir.Content. Root kills and removes by this record, so its folder must be one that New names.
func (d *Daemon) Valid() bool {
	var job, random uint64
	_, _ = fmt.Sscanf(d.Folder, folderFormat, &job, &random) // if this fails, so does the comparison
	return d.Folder == fmt.Sprintf(folderFormat, job, random) && d.UID != 0 && len(d.GPUs) > 0
}

func recordPath(dir string, firstDevice int) string { return fmt.Sprintf("%s/mps%d", dir, firstDevice) }

func (d Daemon) recordPath() string { return recordPath(d.Dir, d.GPUs[0].Device) }

func (d Daemon) save() error { return rundir.Write(d.recordPath(), &d) }

// forget removes the record, unless it cannot be read.
func (d Daemon) forget() error {
	if found, _ := rundir.Read(d.recordPath(), &Daemon{}); !found {
		return nil
	}
	return rundir.Remove(d.recordPath())
}

// List returns the daemons that a step's folder records, and an error if it may have more.
func List(dir string) (daemons []Daemon, first error) {
	devices, first := rundir.Numbered(dir, "mps")
	for _, device := range devices {
		var d Daemon
		if found, err := rundir.Read(recordPath(dir, device), &d); err != nil {
			first = cmp.Or(first, fmt.Errorf("%w; once its job has ended, stop the job's MPS daemon if it runs, and remove the file", err))
		} else if found {
			d.Dir = dir
			daemons = append(daemons, d)
		}
	}
	return daemons, first
}

// UsesAll reports whether the daemon has started, and has each of these GPUs.
func (d Daemon) UsesAll(devices ...int) bool {
	for _, device := range devices {
		if !slices.ContainsFunc(d.GPUs, func(gpu GPU) bool { return gpu.Device == device }) {
			return false
		}
	}
	return d.PID != 0
}
