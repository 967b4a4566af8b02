package mps

import (
	"cmp"
	"fmt"

	"gpu_cmode/internal/rundir"
)

// Valid implements rundir.Content. Root kills and removes by this record, so its directory must be one that New names.
func (d *Daemon) Valid() bool {
	var job, random uint64
	_, _ = fmt.Sscanf(d.Directory, directoryFormat, &job, &random) // if this fails, so does the comparison
	return d.Directory == fmt.Sprintf(directoryFormat, job, random) && d.UID != 0 && len(d.GPUs) > 0
}

func recordPath(dir string, firstDevice int) string { return fmt.Sprintf("%s/mps%d", dir, firstDevice) }

func (d Daemon) recordPath() string { return recordPath(d.StepDir, d.GPUs[0].Device) }

// Save makes the step whose directory is StepDir a holder of the daemon.
func (d Daemon) Save() error { return rundir.Write(d.recordPath(), &d) }

// RemoveRecord undoes Save, unless the record cannot be read.
func (d Daemon) RemoveRecord() error {
	if copied, _ := d.CopyIn(d.StepDir); copied == nil {
		return nil
	}
	return rundir.Remove(d.recordPath())
}

// CopyIn returns a step's copy of the daemon's record, or nil.
func (d Daemon) CopyIn(dir string) (*Daemon, error) {
	copied, err := read(dir, d.GPUs[0].Device)
	if copied == nil || !d.isSame(*copied) {
		return nil, err
	}
	return copied, nil
}

func read(dir string, firstDevice int) (*Daemon, error) {
	var d Daemon
	found, err := rundir.Read(recordPath(dir, firstDevice), &d)
	if err != nil {
		const advice = "once its job has ended, stop the job's MPS daemon if it runs, and remove the file"
		return nil, fmt.Errorf("%w; %s", err, advice)
	}
	if !found {
		return nil, nil
	}
	d.StepDir = dir
	return &d, nil
}

// List returns the daemons that a step's directory records, and an error if it may have more.
func List(dir string) (daemons []Daemon, first error) {
	devices, first := rundir.Numbered(dir, "mps")
	for _, device := range devices {
		d, err := read(dir, device)
		first = cmp.Or(first, err)
		if d != nil {
			daemons = append(daemons, *d)
		}
	}
	return daemons, first
}
