package packages

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// without returns a PATH with all of /usr/bin except some programs.
func without(t *testing.T, programs string) string {
	directory := t.TempDir()
	shell(t, "cd "+directory+"; ln -s /usr/bin/* .; rm -f "+programs)
	return directory
}

func TestCheckNamesWhatToInstall(t *testing.T) {
	output := shell(t, "! PATH="+without(t, "shellcheck mandoc mypy")+" make check")
	assert.Contains(t, output, "check: install these packages: shellcheck mandoc mypy\n")
}
