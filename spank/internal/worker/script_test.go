package worker

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestScriptIsReadAsSbatchReadsIt(t *testing.T) {
	for script, want := range map[string]string{
		"#SBATCH --gpu_cmode=shared":                                 "shared",
		"#SBATCH -N1\t--gpu-cmode  shared # why\r\n":                 "shared",
		"\n  # note\n#SBATCH--gpu_cmode='sha'\"red\"":                "shared",
		"#SBATCH --gpu_cmode\n#SBATCH shared":                        "shared",
		"#SLURM --gpu_c=sh\\ared#x":                                  "shared",
		"#SBATCH --gpu_cmode=mps\n#SBATCH --gpu-c shared":            "shared",
		"#SBATCH --gpu_cmode=shared\n#SBATCH hetjob --gpu_=shared":   "shared",
		"#SBATCH --gpu_cmode":                                        "",
		"#SBATCH --gpu_cmode='shared":                                "shared'",
		"#SBATCH --gpu_cmode='a b#c'":                                "a b#c",
		"#SBATCH -N1\n#SBATCH hetjob\n#SBATCH --gpu_cmode=shared":    "refused",
		"##SBATCH --gpu_cmode=shared":                                "none",
		" #SBATCH --gpu_cmode=shared":                                "none",
		"#sbatch --gpu_cmode=shared":                                 "none",
		"#SBATCH -N1 # --gpu_cmode=shared":                           "none",
		"#SBATCH --comment='x --gpu_cmode=shared'":                   "none",
		`#SBATCH --comment "--gpu_cmode=shared"`:                     "none",
		"#SBATCH -HJ --gpu_cmode=shared":                             "none",
		"#SBATCH --out\n#SBATCH --gpu_cmode=shared":                  "none",
		"#SBATCH --comment -J --gpu_cmode=shared":                    "shared",
		"#SBATCH -Jo --exclusive --gpu_cmode=shared":                 "shared",
		"#SBATCH -J hetjob --gpu_cmode=shared":                       "shared",
		"#SBATCH --another-plugins-flag\n#SBATCH --gpu_cmode=shared": "shared",
		"#SBATCH --gpus=1 --gpu-bind=none --gpu_cmodes=shared":       "none",
		"cat <<END\n#SBATCH --gpu_cmode=shared\nEND":                 "none",
	} {
		got := "none"
		if value, err := optionIn(directives("#!/bin/sh\n" + script)); err != nil {
			got = "refused"
		} else if value != nil {
			got = *value
		}
		assert.Equal(t, want, got, script)
	}
}

func TestOnlyTheStartOfAPlainFileOfTheUsersIsRead(t *testing.T) {
	dir, user := t.TempDir(), uint32(os.Getuid())
	require.NoError(t, os.WriteFile(dir+"/script", make([]byte, maxScript+1), 0o600))
	require.NoError(t, os.Symlink("script", dir+"/link"))
	require.NoError(t, unix.Mkfifo(dir+"/fifo", 0o600))
	text, err := readScript(dir+"/script", user)
	require.NoError(t, err)
	assert.Len(t, text, maxScript)
	for name, uid := range map[string]uint32{"/link": user, "/fifo": user, "/script": user + 1} {
		_, err := readScript(dir+name, uid)
		assert.ErrorContains(t, err, dir+name)
	}
}
