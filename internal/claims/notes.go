package claims

import (
	"fmt"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// note carries to a job's steps what only its prolog can see. A job has one on each node.
type note struct {
	Version int         `json:"version"`
	Mode    nvidia.Mode `json:"mode,omitempty"`
	GPUs    *string     `json:"gpus,omitempty"`
	MPS     bool        `json:"mps,omitempty"`
}

// Valid implements rundir.Content.
func (n *note) Valid() bool { return n.Mode.Valid() || n.Mode == "" && !n.MPS }

// NoteKind starts the name of a note's file. spank/rundir.c looks for the same names.
type NoteKind string

// The kinds of note. Each has the job's GPUs, if the prolog knows them.
const (
	JobNote     NoteKind = "job"     // with the mode that sbatch or salloc gave the job
	DefaultNote NoteKind = "default" // with its partition's default
	GPUsNote    NoteKind = "gpus"    // with no mode, since the request of one srun is not the job's
)

var noteKinds = []NoteKind{JobNote, DefaultNote, GPUsNote}

// Noted is what a job's prolog has left. Its Kind is empty if that is nothing.
type Noted struct {
	Kind NoteKind
	config.Request
	// GPUs is as in SLURM_JOB_GPUS: empty if the job has none on this node, and nil if the prolog cannot know.
	GPUs *string
}

func (s *Store) notePath(kind NoteKind, job uint32) string { return s.Dir.File(fmt.Sprint(kind, job)) }

// WriteNote is for a job's prolog.
func (s *Store) WriteNote(job uint32, noted Noted) error {
	if err := s.Dir.Create(); err != nil {
		return err
	}
	return rundir.Write(s.notePath(noted.Kind, job), &note{rundir.Version, noted.Mode, noted.GPUs, noted.MPS})
}

// ReadNote returns a job's note.
func (s *Store) ReadNote(job uint32) (Noted, error) {
	for _, kind := range noteKinds {
		var n note
		found, readErr := rundir.Read(s.notePath(kind, job), &n)
		if !found && readErr == nil {
			continue
		}
		if err := s.Dir.Check(); err != nil {
			return Noted{}, err
		}
		if readErr != nil {
			return Noted{}, fmt.Errorf("%w; the job's epilog removes it", readErr)
		}
		return Noted{kind, config.Request{Mode: n.Mode, MPS: n.MPS}, n.GPUs}, nil
	}
	return Noted{}, nil
}

// RemoveNote is for a job's epilog.
func (s *Store) RemoveNote(job uint32) error {
	if err := s.Dir.Check(); err != nil {
		return err
	}
	for _, kind := range noteKinds {
		if err := rundir.Remove(s.notePath(kind, job)); err != nil {
			return err
		}
	}
	return nil
}
