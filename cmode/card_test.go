package cmode_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/nvidia"
)

func swap(gpus []nvidia.GPU)    { gpus[0].UUID, gpus[1].UUID = gpus[1].UUID, gpus[0].UUID }
func replace(gpus []nvidia.GPU) { gpus[0].UUID = "GPU-new" }
func withMIG(gpus []nvidia.GPU) { gpus[0].MIG = true }

// repaired returns a host where /dev/nvidia0 has kept its record through a reload of the driver.
func repaired(t *testing.T, args string, change func([]nvidia.GPU)) *host {
	h := newHost(t, args, 0, 1)
	s := h.begin(1, 0)
	require.NoError(t, s.claim(nvidia.Prohibited, 0))
	s.die()
	h.reload(change)
	return h
}

func TestStaleRecordIsDroppedAndTheCardThereGetsTheDefault(t *testing.T) {
	for name, c := range map[string]struct {
		args   string
		change func([]nvidia.GPU)
		modes  string
	}{
		"swapped":          {"", swap, "ES"},
		"replaced":         {"", replace, "ES"},
		"MIG":              {"", withMIG, "SS"},
		"default=previous": {"default=previous", swap, "SS"},
	} {
		h := repaired(t, c.args, c.change)
		assert.NoError(t, h.status().Fault, name)
		failures, _ := h.epilog(1)
		assert.Empty(t, failures, name)
		assert.Equal(t, c.modes, h.modes(), name)
		assert.Contains(t, strings.Join(h.log, "\n"), "/dev/nvidia0: dropping the record of GPU-0", name)
		assert.Empty(t, h.leftovers(), name)

		h = repaired(t, c.args, c.change)
		assert.NoError(t, h.reset(), name)
		assert.Empty(t, h.leftovers(), name)
	}
}

func TestStaleRecordSteersNoClaim(t *testing.T) {
	for _, change := range []func([]nvidia.GPU){swap, replace} {
		h := repaired(t, "", change)
		s := h.begin(2, 0)
		require.NoError(t, s.claim(nvidia.Prohibited, 0))
		assert.Equal(t, "PS", h.modes())
		assert.Empty(t, s.end())
		assert.Equal(t, "ES", h.modes())
	}
}

func TestNewCardThatRefusesItsDefaultIsTriedAgain(t *testing.T) {
	h := repaired(t, "", replace)
	h.failOn("SetMode", lost)
	failures, _ := h.epilog(1)
	assert.Len(t, failures, 1)
	h.driver.Fault = nil
	require.NoError(t, h.runPlain(2, 0))
	assert.Equal(t, "ES", h.modes())
}

func TestCardThatChangesUnderALiveClaimIsAFaultUntilThatEnds(t *testing.T) {
	h := newHost(t, "", 0, 1)
	script, inner := h.begin(1, claims.BatchStep), h.begin(1, 0)
	defer inner.die()
	worker := script.start(nvidia.Prohibited)
	swap(h.driver.GPUs)
	const fault = "job 1 step batch (alice) holds GPU-0, but the driver now has GPU-1 there"
	assert.ErrorContains(t, inner.claim(nvidia.Shared, 0), fault)
	assert.ErrorContains(t, h.status().Fault, fault)
	h.driver.Poke(1, nvidia.Shared)
	assert.Empty(t, worker.Release(script.Step))
	script.die()
	assert.Equal(t, "ES", h.modes())
}

func TestGPUThatTheDriverCannotNameKeepsItsRecord(t *testing.T) {
	h := repaired(t, "", replace)
	h.failOn("Describe", lost)
	failures, _ := h.epilog(1)
	assert.ErrorIs(t, errors.Join(failures...), errDriver)

	h.reload(func([]nvidia.GPU) {})
	h.driver.GPUs = h.driver.GPUs[1:]
	assert.ErrorContains(t, h.runPlain(2, 0), "the driver lists no such GPU")
	assert.ErrorContains(t, h.status().Fault, "if it is gone for good, remove "+h.path("gpu0"))
	assert.NoError(t, os.Remove(h.path("gpu0")))
	assert.NoError(t, h.status().Fault)
}
