package cmode

import (
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/rundir"
)

// What the tests need beyond the exported names. They are in package cmode_test, since the
// mock imports this one.

const (
	BatchStep       = batchStep
	ExternStep      = externStep
	InteractiveStep = interactiveStep
)

// SetAccess stands in for the device fence.
func (n *Node) SetAccess(access func(path string) error) {
	n.probe = func(_ string, paths []string) (answer inventory.Answer) {
		for _, path := range paths {
			answer = append(answer, access(path))
		}
		return answer
	}
}

// Probe answers for a task that has this process's fence.
func (n *Node) Probe(paths []string) []error { return n.probe(n.root, paths) }

// BeforeWrite has guard run before each change of a file. An error from it prevents the change.
func (n *Node) BeforeWrite(guard func(path string) error) {
	n.records.write = func(path string, content rundir.Content) error {
		if err := guard(path); err != nil {
			return err
		}
		return rundir.Write(path, content)
	}
	n.records.remove = func(path string) error {
		if err := guard(path); err != nil {
			return err
		}
		return rundir.Remove(path)
	}
}

// ParseRecord returns a record in a form that encoding/json can write again.
func ParseRecord(data []byte) (any, error) {
	var r record
	return &r, rundir.Decode(data, &r)
}
