package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyAHealthCheckTakesAFaultOfTheSiteForAWarning(t *testing.T) {
	var c checker
	c.fault("the driver hangs")
	c.siteFault("a typo")
	node, site := c.faults[:1], c.faults[1:]
	for name, c := range map[string]struct {
		faults             []error
		nodeOnly           bool
		failures, warnings []error
	}{
		"nothing is wrong":              {nil, true, nil, nil},
		"the node's fault":              {node, false, node, nil},
		"the site's fault":              {site, false, site, nil},
		"--node-only, the node's fault": {node, true, node, nil},
		"--node-only, the site's fault": {site, true, nil, site},
		"--node-only, both":             {c.faults, true, node, site},
	} {
		failures, warnings := verdict(c.faults, c.nodeOnly)
		assert.Equal(t, [][]error{c.failures, c.warnings}, [][]error{failures, warnings}, name)
	}
}
