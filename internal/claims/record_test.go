package claims

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/internal/nvidia"
)

func TestInnermostClaimDecidesAndAmongEqualsTheFirst(t *testing.T) {
	of := func(id uint32, mode nvidia.Mode, inherited bool) Claim {
		return Claim{Step: Step{ID: id}, Mode: mode, Inherited: inherited}
	}
	for name, all := range map[string][]Claim{
		"a step in a script":      {of(BatchStep, nvidia.Exclusive, false), of(0, nvidia.Shared, false)},
		"a script in a job":       {of(InteractiveStep, nvidia.Shared, false), of(ExternStep, nvidia.Exclusive, false)},
		"an inherited request":    {of(0, nvidia.Exclusive, true), of(ExternStep, nvidia.Shared, false)},
		"two that have inherited": {of(BatchStep, nvidia.Shared, true), of(0, nvidia.Exclusive, true)},
	} {
		assert.Equal(t, nvidia.Shared, ModeOf(all), name)
	}
	assert.Empty(t, ModeOf(nil))
}
