package cgroup

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCgroupIsFoundThroughTheMountThatShowsIt(t *testing.T) {
	root := t.TempDir()
	for _, directory := range []string{"/a/slurm/job_7", "/a/job_7", "/b c/slurm/job_7"} {
		require.NoError(t, os.MkdirAll(root+directory, 0o755))
	}
	const v2, freezer = " - cgroup2 none rw\n", " shared:9 - cgroup none rw,cpu,freezer\n"
	for name, c := range map[string]struct{ mounts, controller, path, want string }{
		"v2":                      {"1 0 0:1 / @/a rw" + v2, "", "/slurm/job_7", "/a/slurm/job_7"},
		"v1, mounted together":    {"1 0 0:1 / @/a rw" + freezer, "freezer", "/slurm/job_7", "/a/slurm/job_7"},
		"another controller":      {"1 0 0:1 / @/a rw" + freezer, "devices", "/slurm/job_7", ""},
		"v1 is not v2":            {"1 0 0:1 / @/a rw" + freezer, "", "/slurm/job_7", ""},
		"a branch":                {"1 0 0:1 /box/slurm @/a rw" + v2, "", "/box/slurm/job_7", "/a/job_7"},
		"a branch named alike":    {"1 0 0:1 /box/slurm @/a rw" + v2, "", "/box/slurmjob_7", ""},
		"a space":                 {`1 0 0:1 / @/b\040c rw` + v2, "", "/slurm/job_7", "/b c/slurm/job_7"},
		"a read-only copy":        {"1 0 0:1 / @/a rw" + v2 + `2 0 0:1 / @/b\040c ro` + v2, "", "/slurm/job_7", "/a/slurm/job_7"},
		"a mount that is hidden":  {"1 0 0:1 / @/a rw" + v2 + "2 0 0:1 / @/gone rw" + v2, "", "/slurm/job_7", "/a/slurm/job_7"},
		"a cgroup that has gone":  {"1 0 0:1 / @/a rw" + v2, "", "/slurm/job_8", ""},
		"a path out of the mount": {"1 0 0:1 / @/a rw" + v2, "", "/../b c", ""},
	} {
		directory, _ := Mounts(strings.ReplaceAll(c.mounts, "@", root)).Find(c.controller, c.path)
		assert.Equal(t, c.want, strings.TrimPrefix(directory, root), name)
	}
}
