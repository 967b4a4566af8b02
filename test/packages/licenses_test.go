package packages

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// assertLicenses looks for a passage of each licence under its title.
func assertLicenses(t *testing.T, path string) {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	for title, wanted := range map[string]string{
		"Go's runtime":              "The Go Authors",
		"golang.org/x/sys":          "Redistributions in binary form",
		"github.com/NVIDIA/go-nvml": "END OF TERMS AND CONDITIONS",
		"nvml.h":                    "NVIDIA MAKES NO REPRESENTATION",
	} {
		_, section, _ := strings.Cut(string(text), "\n======== "+title)
		section, _, _ = strings.Cut(section, "\n======== ")
		assert.Contains(t, section, wanted, title)
	}
	assert.NotContains(t, string(text), "testify", "only the tests use it")
}

func TestDebHoldsTheLicensesOfWhatIsLinkedIn(t *testing.T) {
	root := t.TempDir()
	shell(t, `dpkg -x "$TEST_KIT"/*.deb `+root)
	assertLicenses(t, root+"/usr/share/gpu_cmode/THIRD_PARTY_LICENSES")
}
