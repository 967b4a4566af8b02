package cmode

import (
	"fmt"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// note carries what only a job's prolog can see to the job's steps: its request and its
// GPUs to the extern step, or its partition's default to all.
type note struct {
	Version int         `json:"version"`
	Mode    nvidia.Mode `json:"mode"`
	GPUs    string      `json:"gpus"`
	MPS     bool        `json:"mps,omitempty"`
}

// Valid implements rundir.Content.
func (n *note) Valid() bool { return n.Mode.Valid() }

func (n *Node) notePath(job uint32, isDefault bool) string {
	if isDefault {
		return n.dir.File(fmt.Sprint("default", job))
	}
	return n.dir.File(fmt.Sprint("job", job))
}

// NoteRequest records a job's request, or its partition's default. For a request, the caller must know
// that no other job can share the GPUs of this node, since a prolog cannot tell a shard from a whole GPU.
func (n *Node) NoteRequest(job uint32, grant Grant, request config.Request) error {
	if err := n.dir.Create(); err != nil {
		return err
	}
	return n.write(n.notePath(job, request.Weak), &note{rundir.Version, request.Mode, grant.list, request.MPS})
}

// Noted returns what the prolog has left for a step, if anything, with the job's GPUs.
func (n *Node) Noted(step Step) (Grant, config.Request, error) {
	if step.ID == externStep {
		if grant, request, err := n.readNote(step.Job, false); err != nil || request.Mode != "" {
			return grant, request, err
		}
	}
	return n.readNote(step.Job, true)
}

func (n *Node) readNote(job uint32, isDefault bool) (Grant, config.Request, error) {
	var noted note
	found, readErr := rundir.Read(n.notePath(job, isDefault), &noted)
	if !found && readErr == nil {
		return Grant{}, config.Request{}, nil
	}
	if err := n.dir.Check(); err != nil {
		return Grant{}, config.Request{}, err
	}
	if readErr != nil {
		return Grant{}, config.Request{}, fmt.Errorf("%w; the job's epilog removes it", readErr)
	}
	return Grant{list: noted.GPUs}, config.Request{Mode: noted.Mode, MPS: noted.MPS, Weak: isDefault}, nil
}
