package cmode

import (
	"fmt"

	"gpu_cmode/internal/rundir"
)

// note carries what only a job's prolog can see to the job's steps: its request and its
// GPUs to the extern step, or its partition's default to all.
type note struct {
	Version int    `json:"version"`
	Mode    Mode   `json:"mode"`
	GPUs    string `json:"gpus"`
}

// Valid implements rundir.Content.
func (n *note) Valid() bool { return n.Mode.valid() }

func (n *Node) notePath(job uint32, isDefault bool) string {
	if isDefault {
		return n.dir.File(fmt.Sprint("default", job))
	}
	return n.dir.File(fmt.Sprint("job", job))
}

// Note records a job-wide request. The caller must know that no other job can share the
// GPUs of this node, since a prolog cannot tell a shard from a whole GPU.
func (n *Node) Note(job uint32, grant Grant, mode Mode) error { return n.note(job, grant, mode, false) }

// NoteDefault records the default of the partition that a job runs in.
func (n *Node) NoteDefault(job uint32, grant Grant, mode Mode) error {
	return n.note(job, grant, mode, true)
}

func (n *Node) note(job uint32, grant Grant, mode Mode, isDefault bool) error {
	if err := n.dir.Create(); err != nil {
		return err
	}
	return n.write(n.notePath(job, isDefault), &note{rundir.Version, mode, grant.list})
}

// Noted returns what the prolog has left for a step, if anything, with the job's GPUs.
func (n *Node) Noted(step Step) (Grant, Request, error) {
	if step.ID == externStep {
		if grant, request, err := n.readNote(step.Job, false); err != nil || request.Mode != "" {
			return grant, request, err
		}
	}
	return n.readNote(step.Job, true)
}

func (n *Node) readNote(job uint32, isDefault bool) (Grant, Request, error) {
	var noted note
	found, readErr := rundir.Read(n.notePath(job, isDefault), &noted)
	if !found && readErr == nil {
		return Grant{}, Request{}, nil
	}
	if err := n.dir.Check(); err != nil {
		return Grant{}, Request{}, err
	}
	if readErr != nil {
		return Grant{}, Request{}, fmt.Errorf("%w; the job's epilog removes it", readErr)
	}
	return Grant{list: noted.GPUs}, Request{Mode: noted.Mode, Weak: isDefault}, nil
}
