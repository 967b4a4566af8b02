package cmode

import (
	"errors"
	"fmt"
	"io/fs"
)

// note carries what only a job's prolog can see to the job's steps: its request and its
// GPUs to the extern step, or its partition's default to all.
type note struct {
	Version int    `json:"version"`
	Mode    Mode   `json:"mode"`
	GPUs    string `json:"gpus"`
}

func (s state) notePath(job uint32, weak bool) string {
	if weak {
		return fmt.Sprintf("%s/default%d", s.dir, job)
	}
	return fmt.Sprintf("%s/job%d", s.dir, job)
}

// Note records a job-wide request. The caller must know that no other job can share the
// GPUs of this node, since a prolog cannot tell a shard from a whole GPU.
func (n *Node) Note(job uint32, grant Grant, mode Mode) error { return n.note(job, grant, mode, false) }

// NoteDefault records the default of the partition that a job runs in.
func (n *Node) NoteDefault(job uint32, grant Grant, mode Mode) error {
	return n.note(job, grant, mode, true)
}

func (n *Node) note(job uint32, grant Grant, mode Mode, weak bool) error {
	if err := n.state.create(); err != nil {
		return err
	}
	return n.state.write(n.state.notePath(job, weak), note{recordVersion, mode, grant.list})
}

// Noted returns what the prolog has left for a step, if anything, with the job's GPUs.
func (n *Node) Noted(step Step) (Grant, Request, error) {
	for _, weak := range []bool{false, true} {
		path := n.state.notePath(step.Job, weak)
		data, err := read(path)
		if errors.Is(err, fs.ErrNotExist) || !weak && step.ID != externStep {
			continue
		}
		if err := n.state.check(); err != nil {
			return Grant{}, Request{}, err
		}
		var noted note
		if err == nil {
			err = decode(data, &noted)
		}
		if err == nil && !noted.Mode.valid() {
			err = errDamaged
		}
		if err != nil {
			return Grant{}, Request{}, fmt.Errorf("cannot read %s: %w; the job's epilog removes it", path, err)
		}
		return Grant{list: noted.GPUs}, Request{Mode: noted.Mode, Weak: weak}, nil
	}
	return Grant{}, Request{}, nil
}

// ClaimNoted is Claim for an extern step, with the request that Note recorded, if any.
func (n *Node) ClaimNoted(step Step) (Outcome, error) {
	grant, request, err := n.Noted(step)
	if err != nil || request.Mode == "" || request.Weak {
		return Outcome{}, err
	}
	return n.Claim(step, grant, request.Mode)
}
