package reconcile

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/internal/nvidia"
)

func TestWhatAGPUGoesBackTo(t *testing.T) {
	const none, shared, exclusive, prohibited = "", nvidia.Shared, nvidia.Exclusive, nvidia.Prohibited
	for name, c := range map[string]struct {
		facts facts // now, held, restore, nodeDefault, mayTighten
		want  Target
	}{
		"the last claim has ended":   {facts{shared, none, exclusive, none, true}, Target{exclusive, exclusive, none}},
		"an outer claim is left":     {facts{prohibited, shared, exclusive, none, true}, Target{shared, exclusive, none}},
		"a first claim":              {facts{prohibited, shared, none, exclusive, true}, Target{shared, exclusive, none}},
		"the same, with no default":  {facts{prohibited, shared, none, none, true}, Target{shared, prohibited, none}},
		"a reset of an idle node":    {facts{shared, none, shared, exclusive, true}, Target{exclusive, exclusive, none}},
		"a less strict default":      {facts{prohibited, none, none, exclusive, false}, Target{exclusive, exclusive, none}},
		"a reset that must wait":     {facts{shared, none, none, exclusive, false}, Target{shared, shared, exclusive}},
		"the same, under a claim":    {facts{shared, prohibited, shared, exclusive, false}, Target{prohibited, shared, exclusive}},
		"a claim on the default":     {facts{shared, shared, exclusive, exclusive, false}, Target{shared, exclusive, none}},
		"a repair that must wait":    {facts{shared, none, exclusive, none, false}, Target{shared, exclusive, exclusive}},
		"a repair, and then a reset": {facts{prohibited, none, shared, exclusive, false}, Target{shared, shared, exclusive}},
	} {
		assert.Equal(t, c.want, targetOf(c.facts), name)
	}
}
