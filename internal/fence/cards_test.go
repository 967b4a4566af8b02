package fence

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/slurmconf"
)

func TestCardIsSpareOnlyWhereThatCannotBeAMistake(t *testing.T) {
	root := t.TempDir()
	const host = `mkdir -p dev/dri dev/vfio sys/class/drm/renderD128/device; touch dev/nvidia0 dev/nvidia1 dev/nvidia2 dev/dri/renderD128 dev/dri/renderD129 dev/vfio/1
		ln -s nvidia1 dev/link; ln dev/nvidia2 dev/twin; echo 0x10de >sys/class/drm/renderD128/device/vendor`
	require.NoError(t, exec.Command("sh", "-ec", "cd "+root+"; "+host).Run())
	files, err := ListFiles(root)
	require.NoError(t, err)
	for _, c := range []struct {
		gres, lines string
		spare       []int
		misnamed    string
	}{
		{"gpu:3", "Name=gpu File=/dev/nvidia[0-2]", nil, ""},
		{"gpu:2", "Name=gpu File=/dev/nvidia[0,2]", []int{1}, ""},
		{"gpu:2,shard:8", "Name=gpu File=/dev/nvidia[0,2]\nName=shard Count=8 File=/dev/nvidia[0,2]", []int{1}, ""},
		{"gpu:2", "Name=gpu File=/dev/link,/dev/twin", []int{0}, ""},
		{"gpu:1", "Name=gpu MultipleFiles=/dev/dri/renderD128,/dev/nvidia2", []int{0, 1}, ""},
		{"gpu:1", "Name=gpu File=/dev/vfio/1", []int{0, 1, 2}, ""},
		{"gpu:1", "Name=gpu File=/dev/dri/renderD129", []int{0, 1, 2}, ""},
		{"tmp:1", "Name=tmp Count=1", []int{0, 1, 2}, ""},
		{"rtx4090:3", "Name=rtx4090 File=/dev/nvidia[0-2]", []int{0, 1, 2}, "rtx4090"},

		{"gpu:3", "Name=gpu File=/dev/nvidia[0-1]", nil, ""},
		{"gpu:1", "Name=gpu File=/dev/nvidia[0-1]", nil, ""},
		{"gpu:2", "Name=gpu File=/dev/nvidia[0,7]", nil, ""},
		{"gpu:2", "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-1]", nil, ""},
		{"gpu:2", "Name=gpu File=/dev/nvidia[0-1]\nInclude /nowhere", nil, ""},
		{"gpu:1", "Name=gpu File=/dev/dri/renderD128", nil, ""},
		{"gpu:2,old:1", "Name=gpu File=/dev/nvidia[0-1]\nName=old File=/dev/nvidia2", nil, "old"},
	} {
		require.NoError(t, os.WriteFile(root+"/slurm.conf", []byte("GresTypes=gpu\nNodeName=n1 Gres="+c.gres), 0o644))
		require.NoError(t, os.WriteFile(root+"/gres.conf", []byte(c.lines), 0o644))
		conf, err := slurmconf.Load(root + "/slurm.conf")
		require.NoError(t, err)
		spareOn := func(node slurmconf.Node) (spare []int) {
			for _, device := range files.Devices {
				if files.Cards(root, node).IsSpare(device) {
					spare = append(spare, device)
				}
			}
			return spare
		}
		name := strings.Join([]string{c.gres, c.lines}, "; ")
		assert.Equal(t, c.spare, spareOn(conf.Node("n1")), name)
		assert.Equal(t, c.misnamed, files.Cards(root, conf.Node("n1")).Misnamed, name)

		dynamic := conf.Node("n2")
		dynamic.Gres, dynamic.Listed = c.gres, true // as the controller has said
		assert.Empty(t, slices.Concat(spareOn(dynamic), spareOn(slurmconf.Node{})), name)
	}
}
