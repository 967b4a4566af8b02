package rig

import (
	"os"
	"strings"

	"github.com/stretchr/testify/require"
)

// Example returns the first code block under a heading in one of the checkout's pages.
func (r *Rig) Example(page, heading string) string {
	r.t.Helper()
	text, err := os.ReadFile(page)
	require.NoError(r.t, err)
	_, section, _ := strings.Cut(string(text), "# "+heading+"\n")
	parts := strings.SplitN(section, "```", 3)
	require.Len(r.t, parts, 3, "%s has no example under %q", page, heading)
	_, code, _ := strings.Cut(parts[1], "\n")
	return code
}
