package cmode_test

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// The files in testdata/format1 never change: running jobs hold such files across an upgrade.
func TestFormat1StillOpens(t *testing.T) {
	h := newHost(t, "", 0, 1, 2)
	h.driver.Poke(2, nvidia.Shared)
	job := h.adopt(4212, claims.ExternStep, "4212.extern.1")
	defer job.die()
	require.NoError(t, os.CopyFS(h.path(""), os.DirFS("testdata/format1")))
	script := h.adopt(4211, claims.BatchStep, "4211.batch.18f3a1c2d4e5b607")
	inner := h.adopt(4211, 3, "4211.3.18f3a1c9a0b1c2d3")

	gpus, err := h.statuses()
	require.NoError(t, err)
	assert.Equal(t, []claims.Claim{{Step: inner.Step, Dir: inner.directory, Mode: nvidia.Exclusive}, {Step: script.Step, Dir: script.directory, Mode: nvidia.Shared}}, gpus[0].Holders)
	assert.Empty(t, inner.end())
	assert.Equal(t, "SES", h.modes())
	assert.Empty(t, script.end())
	h.epilog(4211)
	require.NoError(t, h.runPlain(4213, 2))
	noted, err := h.node().Store.ReadNote(4212)
	require.NoError(t, err)
	require.NoError(t, job.launch(h.node(1), ofJob(*noted.GPUs), noted.Request)[0].Err)
	assert.Equal(t, "PSE", h.modes())
}

// These have the fields of format 1 that its first release did not write.
func TestFormat1WithDefaultsAndDaemonsStillOpens(t *testing.T) {
	h := newHost(t, "", 0)
	job := h.adopt(4213, claims.ExternStep, "4213.extern.18f3a1c2d4e5b601")
	defer job.die()
	owner := h.adopt(4213, 0, "4213.0.18f3a1c2d4e5b602")
	require.NoError(t, os.CopyFS(h.path(""), os.DirFS("testdata/format1-mps")))

	gpus, err := h.statuses()
	require.NoError(t, err)
	assert.Equal(t, []claims.Claim{
		{Step: owner.Step, Dir: owner.directory, Mode: nvidia.Exclusive, MPS: true}, {Step: job.Step, Dir: job.directory, Mode: nvidia.Shared, Inherited: true},
	}, gpus[0].Holders)
	require.NotNil(t, gpus[0].MPS.Held)
	assert.Equal(t, "/dev/shm/gpu_cmode.4213.0123456789abcdef/pipes", gpus[0].MPS.Pipes())
	noted, err := h.node().Store.ReadNote(4213)
	require.NoError(t, err)
	gpu := "0"
	assert.Equal(t, claims.Noted{Kind: claims.DefaultNote, Request: config.Request{Mode: nvidia.Shared}, GPUs: &gpu}, noted)
	assert.Regexp(t, `^\[the MPS daemon of job 4213 on /dev/nvidia0 has died[^]]*\]$`, owner.end(), "the sample has no process")
	assert.Equal(t, "S", h.modes())
	assert.NoDirExists(t, h.path("steps/"+owner.directory))
}

func TestUnreadableRecordIsKeptAndItsGPULeftAlone(t *testing.T) {
	const start = `{"version":1,"uuid":"GPU-0","restore":"shared"`
	for text, cause := range map[string]string{
		"":                            "damaged",
		start:                         "damaged",
		`{"uuid":"GPU-0"}`:            "damaged",
		start + `,"confirmed":"odd"}`: "damaged",
		start + `,"claims":[{"mode":"shared","folder":"1.0/../.."}]}`: "damaged",
		`{"version":2,"claims":"of another shape"}`:                   "written by a newer gpu_cmode",
	} {
		h := newHost(t, "", 0, 1)
		s := h.begin(1, 0)
		require.NoError(t, os.WriteFile(h.path("gpu0"), []byte(text), 0o600))
		err := s.claim(nvidia.Shared, 0)
		assert.ErrorContains(t, err, h.path("gpu0"))
		assert.ErrorContains(t, err, cause)
		assert.NoError(t, s.claim(nvidia.Shared, 1))
		assert.Empty(t, s.end())
		failures, _ := h.epilog(1)
		assert.Len(t, failures, 1)
		assert.Equal(t, "EE", h.modes())
		assert.FileExists(t, h.path("gpu0"))
	}
}

func TestLinkInTheStateDirectoryIsNotFollowed(t *testing.T) {
	for _, name := range []string{"gpu0", "gpu0.new", "gpu0.lock"} {
		h := newHost(t, "", 0)
		s := h.begin(1, 0)
		require.NoError(t, os.Symlink(h.root+"/target", h.path(name)))
		assert.ErrorContains(t, s.claim(nvidia.Shared, 0), h.path(name))
		assert.NoFileExists(t, h.root+"/target")
		assert.Equal(t, "E", h.modes())
		s.die()
	}
}

func FuzzRecord(f *testing.F) {
	for _, name := range []string{"gpu0", "gpu2", "job4212"} {
		data, err := os.ReadFile("testdata/format1/" + name)
		require.NoError(f, err)
		f.Add(data)
		f.Add(data[:len(data)/2])
	}
	f.Add([]byte(`{"version":1,"uuid":"x","restore":"shared","claims":[null]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var record, again claims.Record
		if err := rundir.Decode(data, &record); err != nil {
			requireShortPlainLine(t, err)
			return
		}
		written, err := json.Marshal(record)
		require.NoError(t, err)
		require.NoError(t, rundir.Decode(written, &again))
		require.Equal(t, record, again)
	})
}
