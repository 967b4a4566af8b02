package cmode

import "gpu_cmode/internal/inventory"

// What the tests in package cmode_test need beyond the exported names.

// SetAccess stands in for the device cgroup.
func (n *Node) SetAccess(access func(path string) error) {
	n.probe = func(_ string, paths []string) (answer inventory.Answer) {
		for _, path := range paths {
			answer = append(answer, access(path))
		}
		return answer
	}
}

// Probe answers for a task that is in this process's device cgroup.
func (n *Node) Probe(paths []string) []error { return n.probe(n.root, paths) }
