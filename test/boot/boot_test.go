// Package boot tests the boot unit under systemd, in qemu guests. scripts/testing/test-boot runs it.
package boot

import (
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// node is what a guest reports once it has booted.
type node struct {
	modes string // when slurmd started: S for shared, P for prohibited, E for exclusive
	unit  string // the state and the result of gpu-cmode-reset.service
	tries int    // how often gpu-cmode asked for the driver
}

// boot takes the arguments of node.sh. Whatever they are, slurmd must come into service.
func boot(t *testing.T, args ...string) node {
	t.Helper()
	if os.Getenv("TEST_KERNEL") == "" {
		t.Skip("the guests need root and qemu: use make test-boot")
	}
	t.Parallel()
	args = append([]string{"--systemd", os.Getenv("TEST_ROOT"), os.Getenv("TEST_KERNEL"), os.Getenv("TEST_KIT"), "node.sh"}, args...)
	console, err := exec.Command("scripts/testing/guest", args...).CombinedOutput()
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(string(console))
		}
	})
	require.NoError(t, err)
	facts := map[string]string{}
	for line := range strings.Lines(string(console)) {
		if fact, ok := strings.CutPrefix(strings.TrimSpace(line), "fact "); ok {
			name, value, _ := strings.Cut(fact, "=")
			facts[name] = value
		}
	}
	assert.Equal(t, "active idle", facts["slurmd"])
	tries, err := strconv.Atoi(facts["tries"])
	require.NoError(t, err)
	return node{facts["modes"], facts["unit"], tries}
}

func TestDefaultIsSetBeforeSlurmdStarts(t *testing.T) {
	assert.Equal(t, node{modes: "EE", unit: "active success", tries: 1}, boot(t, "early"))
}

func TestDefaultIsSetWhereSlurmHasItsOwnPrefix(t *testing.T) {
	assert.Equal(t, node{modes: "EE", unit: "active success", tries: 1}, boot(t, "early", "prefix"))
}

func TestSlurmdWaitsForALateDriver(t *testing.T) {
	n := boot(t, "late")
	assert.Equal(t, "EE", n.modes)
	assert.Equal(t, "active success", n.unit)
	assert.Greater(t, n.tries, 1)
}

func TestNodeBootsThoughItsDriverNeverComes(t *testing.T) {
	n := boot(t, "never")
	assert.Equal(t, "SS", n.modes)
	assert.Equal(t, "failed timeout", n.unit)
	assert.Greater(t, n.tries, 1)
}

func TestConfiglessOverrideAlsoWaitsForALateDriver(t *testing.T) {
	n := boot(t, "late", `[Service]
ExecStart=
ExecStart=/usr/libexec/gpu-cmode-reset --plugstack /etc/gpu_cmode.conf`)
	assert.Equal(t, "PP", n.modes)
	assert.Equal(t, "active success", n.unit)
	assert.Greater(t, n.tries, 1)
}
