package cmode_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/nvidia"
)

func TestResetGivesEachGPUItsHoldersModeOrTheDefault(t *testing.T) {
	// GPU 0 is held, 1 was left by a dead step, 2 is idle, and 3 has MIG on.
	for args, want := range map[string]string{"": "SEEP", "default=shared": "SSSP", "default=previous": "SEPP"} {
		h := newHost(t, args, 0, 1, 2, 3)
		script, inner, dead := h.begin(1, claims.BatchStep), h.begin(1, 0), h.begin(2, 0)
		require.NoError(t, script.claim(nvidia.Shared, 0))
		require.NoError(t, inner.claim(nvidia.Prohibited, 0))
		require.NoError(t, dead.claim(nvidia.Prohibited, 1))
		inner.die()
		dead.die()
		h.driver.GPUs[3].MIG = true
		h.driver.Poke(2, nvidia.Prohibited)
		h.driver.Poke(3, nvidia.Prohibited)

		require.NoError(t, h.reset())
		assert.Equal(t, want, h.modes(), args)
		assert.ElementsMatch(t, []string{h.path("gpu0"), h.path("steps/" + script.directory)}, h.leftovers())
		script.die()
	}
}

func TestResetFailsOnlyForTheGPUThatIsInTrouble(t *testing.T) {
	for _, method := range []string{"Describe", "SetMode"} {
		for _, fault := range []func() error{lost, hang} {
			h := newHost(t, "timeout=1 default=shared", 0, 1)
			h.failOn(method, fault)
			assert.Regexp(t, `^(/dev/nvidia0|GPU at index 0): .*$`, h.reset())
			assert.Equal(t, "ES", h.modes())
		}
	}
}
