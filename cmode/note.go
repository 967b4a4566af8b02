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

// Notes is the prologs' notes on a node.
type Notes struct{ dir rundir.Dir }

func (ns Notes) remove(job uint32) error {
	if err := rundir.Remove(ns.path(job, false)); err != nil {
		return err
	}
	return rundir.Remove(ns.path(job, true))
}

func (ns Notes) path(job uint32, isDefault bool) string {
	if isDefault {
		return ns.dir.File(fmt.Sprint("default", job))
	}
	return ns.dir.File(fmt.Sprint("job", job))
}

// Write records a job's request, or its partition's default. For a request, the caller must know
// that no other job can share the GPUs of this node, since a prolog cannot tell a shard from a whole GPU.
func (ns Notes) Write(job uint32, grant Grant, request config.Request) error {
	if err := ns.dir.Create(); err != nil {
		return err
	}
	return rundir.Write(ns.path(job, request.Weak), &note{rundir.Version, request.Mode, grant.list, request.MPS})
}

// For returns what the prolog has left for a step, if anything, with the job's GPUs.
func (ns Notes) For(step Step) (Grant, config.Request, error) {
	if step.ID == externStep {
		if grant, request, err := ns.read(step.Job, false); err != nil || request.Mode != "" {
			return grant, request, err
		}
	}
	return ns.read(step.Job, true)
}

func (ns Notes) read(job uint32, isDefault bool) (Grant, config.Request, error) {
	var noted note
	found, readErr := rundir.Read(ns.path(job, isDefault), &noted)
	if !found && readErr == nil {
		return Grant{}, config.Request{}, nil
	}
	if err := ns.dir.Check(); err != nil {
		return Grant{}, config.Request{}, err
	}
	if readErr != nil {
		return Grant{}, config.Request{}, fmt.Errorf("%w; the job's epilog removes it", readErr)
	}
	return Grant{list: noted.GPUs}, config.Request{Mode: noted.Mode, MPS: noted.MPS, Weak: isDefault}, nil
}
