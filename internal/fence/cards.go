package fence

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

// Cards is what gres.conf says about a node's NVIDIA cards.
type Cards struct {
	// OfSlurm has the device behind each GPU that gres.conf names, or NoCard.
	OfSlurm []int
	// Complete says that Slurm gives jobs no other card. Where that cannot be told from a mistake, it is false.
	Complete bool
	// Misnamed is a GRES that has the file of a card, but is not named gpu.
	Misnamed string
}

// NoCard stands for a GPU whose files lead to no /dev/nvidiaN.
const NoCard = -1

// IsSpare reports whether the site has left a card out on purpose, as one for the display.
func (c Cards) IsSpare(device int) bool { return c.Complete && !slices.Contains(c.OfSlurm, device) }

// Cards compares gres.conf with /dev on the host under root.
func (f Files) Cards(root string, node slurmconf.Node) (c Cards) {
	conf, count := node.GresConf, node.Count("gpu")
	isClear := conf.AutoDetect == "" && conf.Err == nil && len(conf.Files) == count
	for _, files := range conf.Files {
		device, isKnown := f.behind(root, files)
		c.OfSlurm, isClear = append(c.OfSlurm, device), isClear && isKnown
	}
	for _, other := range conf.Others {
		if device, _ := f.behind(root, other.Files); device != NoCard {
			c.Misnamed, isClear = other.Name, false
		}
	}
	if count == 0 {
		c.OfSlurm, isClear = nil, true
	}
	c.Complete = isClear && node.Listed && !node.Dynamic
	return c
}

// behind returns the device that one GPU's files lead to. Slurm fences a file by its device number, whatever its name.
func (f Files) behind(root string, files []string) (device int, isKnown bool) {
	device, allExist, mayBeNVIDIA := NoCard, true, false
	for _, file := range files {
		target, _ := filepath.EvalSymlinks(root + file)
		var info unix.Stat_t
		if err := unix.Stat(target, &info); err != nil {
			allExist = false
			continue
		}
		for _, candidate := range f.Devices {
			var its unix.Stat_t
			err := unix.Stat(root+nvidia.Path(candidate), &its)
			if err == nil && (its.Dev == info.Dev && its.Ino == info.Ino || its.Rdev == info.Rdev && its.Rdev != 0) {
				device = candidate
			}
		}
		// A site may name an NVIDIA card by its file in /dev/dri alone.
		vendor, _ := os.ReadFile(root + "/sys/class/drm/" + filepath.Base(target) + "/device/vendor")
		mayBeNVIDIA = mayBeNVIDIA || strings.TrimSpace(string(vendor)) == nvidiaVendor
	}
	return device, allExist && (device != NoCard || !mayBeNVIDIA)
}
