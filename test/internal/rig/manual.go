package rig

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
)

// Example returns the first code block under a heading in one of the checkout's pages.
func (r *Rig) Example(page, heading string) string { return Example(r.t, page, heading) }

// Example is Rig.Example for a test that has no cluster yet.
func Example(t *testing.T, page, heading string) string {
	t.Helper()
	if err := cluster.Available(); err != nil {
		t.Skip(err)
	}
	_, section, _ := strings.Cut(Page(t, page), "# "+heading+"\n")
	parts := strings.SplitN(section, "```", 3)
	require.Len(t, parts, 3, "%s has no example under %q", page, heading)
	_, code, _ := strings.Cut(parts[1], "\n")
	return code
}

// Page returns the text of a page of the manual.
func Page(t *testing.T, page string) string {
	t.Helper()
	text, err := os.ReadFile(page)
	if err != nil { // a guest has no checkout
		text, err = os.ReadFile(os.Getenv("TEST_KIT") + "/" + page)
	}
	require.NoError(t, err)
	return string(text)
}
