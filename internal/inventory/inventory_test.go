package inventory

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

func TestCardIsUnmanagedOnlyWhereThatCannotBeAMistake(t *testing.T) {
	root := t.TempDir()
	const host = `mkdir -p dev/dri dev/vfio sys/class/drm/renderD128/device; touch dev/nvidia0 dev/nvidia1 dev/nvidia2 dev/dri/renderD128 dev/dri/renderD129 dev/vfio/1
		ln -s nvidia1 dev/link; ln dev/nvidia2 dev/twin; echo 0x10de >sys/class/drm/renderD128/device/vendor`
	require.NoError(t, exec.Command("sh", "-ec", "cd "+root+"; "+host).Run())
	for _, c := range []struct {
		gres, lines string
		unmanaged   []int
		misnamed    string
	}{
		{"gpu:3", "Name=gpu File=/dev/nvidia[0-2]", nil, ""},
		{"gpu:2", "Name=gpu File=/dev/nvidia[0,2]", []int{1}, ""},
		{"gpu:2", "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-1]", []int{2}, ""},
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
		{"gpu:2", "AutoDetect=nvml", nil, ""},
		{"gpu:2", "AutoDetect=nvml\nName=gpu File=/dev/nvidia0", nil, ""},
		{"gpu:2", "Name=gpu File=/dev/nvidia[0-1]\nInclude /nowhere", nil, ""},
		{"gpu:1", "Name=gpu File=/dev/dri/renderD128", nil, ""},
		{"gpu:2,old:1", "Name=gpu File=/dev/nvidia[0-1]\nName=old File=/dev/nvidia2", nil, "old"},
	} {
		require.NoError(t, os.WriteFile(root+"/slurm.conf", []byte("GresTypes=gpu\nNodeName=n1 Gres="+c.gres), 0o644))
		require.NoError(t, os.WriteFile(root+"/gres.conf", []byte(c.lines), 0o644))
		conf, err := slurmconf.Load(root + "/slurm.conf")
		require.NoError(t, err)
		unmanagedOn := func(node slurmconf.Node) []int {
			return append([]int(nil), Read(root, node, Probe).Unmanaged([]int{0, 1, 2})...)
		}
		name := strings.Join([]string{c.gres, c.lines}, "; ")
		assert.Equal(t, c.unmanaged, unmanagedOn(conf.Node("n1")), name)
		assert.Equal(t, c.misnamed, Read(root, conf.Node("n1"), Probe).Gres.Misnamed, name)

		dynamic := conf.Node("n2")
		dynamic.Gres, dynamic.Listed = c.gres, true // as the controller has said
		assert.Empty(t, slices.Concat(unmanagedOn(dynamic), unmanagedOn(slurmconf.Node{})), name)
	}
}

func TestDriverIsComparedWithGresInBothDirections(t *testing.T) {
	card := func(device int) nvidia.GPU { return nvidia.GPU{Device: device} }
	lost, hidden := nvidia.GPU{Err: assert.AnError}, nvidia.GPU{Err: nvidia.ErrDenied}
	all, display := Access{Usable: []int{0, 1, 2}}, Gres{Devices: []int{0, 1}, NamesAll: true}
	for name, c := range map[string]struct {
		gres Gres
		own  Access
		gpus nvidia.GPUs
		want *Mismatch
	}{
		"a file with no card":      {Gres{}, all, nvidia.GPUs{card(0), card(1)}, nil},
		"one more":                 {Gres{}, all, nvidia.GPUs{card(0), card(1), card(2)}, &Mismatch{3, 2}},
		"one more, and it is lost": {Gres{}, all, nvidia.GPUs{card(0), card(1), lost}, &Mismatch{3, 2}},
		"one more, and denied":     {Gres{}, Access{Usable: []int{0, 2}, Denied: []int{1}}, nvidia.GPUs{card(0), hidden, card(2)}, &Mismatch{3, 2}},
		"one has gone":             {Gres{}, all, nvidia.GPUs{card(0)}, &Mismatch{1, 2}},
		"no file has been made":    {Gres{}, Access{}, nvidia.GPUs{card(0), card(1)}, nil},
		"MIG":                      {Gres{}, all, nvidia.GPUs{{MIG: true}}, nil},
		"a display card":           {display, all, nvidia.GPUs{card(0), card(1), card(2)}, nil},
		"a lost display card":      {display, all, nvidia.GPUs{card(0), card(1), lost}, nil},
		"it hides no loss":         {display, all, nvidia.GPUs{card(0), card(2)}, &Mismatch{1, 2}},
	} {
		node := Inventory{Slurm: slurmconf.Node{Listed: true, Gres: "gpu:2"}, Own: c.own, Gres: c.gres, GPUs: c.gpus}
		node.Gres.NVIDIA = 2
		assert.Equal(t, c.want, node.Mismatch(), name)
	}
}
