package claims

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/rundir"
)

// cmode/testdata/format1-full has every kind of file and every field of version 0.1.0. They never change.
func TestRecordsAndNotesOfTheLastVersionOpenWhole(t *testing.T) {
	for name, content := range map[string]rundir.Content{"gpu0": &Record{}, "gpu1": &Record{}, "job1": &note{}, "default2": &note{}} {
		stored, err := os.ReadFile("../../cmode/testdata/format1-full/" + name)
		require.NoError(t, err)
		require.NoError(t, rundir.Decode(stored, content), name)
		written, err := json.Marshal(content)
		require.NoError(t, err)
		assert.JSONEq(t, string(stored), string(written), name)
	}
}
