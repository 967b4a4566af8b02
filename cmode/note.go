package cmode

import (
	"errors"
	"fmt"
	"io/fs"
)

// note carries a job's request from its prolog, which sees the request and the job's
// GPUs, to its extern step, which sees neither but lives as long as the job.
type note struct {
	Version int    `json:"version"`
	Mode    Mode   `json:"mode"`
	GPUs    string `json:"gpus"`
}

func (s state) notePath(job uint32) string { return fmt.Sprintf("%s/job%d", s.dir, job) }

// Note records a job-wide request. The caller must know that no other job can share the
// GPUs of this node, since a prolog cannot tell a shard from a whole GPU.
func (n *Node) Note(job uint32, grant Grant, mode Mode) error {
	if err := n.state.create(); err != nil {
		return err
	}
	return n.state.write(n.state.notePath(job), note{recordVersion, mode, grant.list})
}

// ClaimNoted is Claim for an extern step, with the request that Note recorded, if any.
func (n *Node) ClaimNoted(step Step) (Outcome, error) {
	if err := n.state.check(); err != nil {
		return Outcome{}, err
	}
	path := n.state.notePath(step.Job)
	data, err := read(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Outcome{}, nil
	}
	var noted note
	if err == nil {
		err = decode(data, &noted)
	}
	if err == nil && !noted.Mode.valid() {
		err = errDamaged
	}
	if err != nil {
		return Outcome{}, fmt.Errorf("cannot read %s: %w; the job's epilog removes it", path, err)
	}
	return n.Claim(step, Grant{list: noted.GPUs}, noted.Mode)
}
