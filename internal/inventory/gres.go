package inventory

import (
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

// Gres is what gres.conf says about the cards in /dev.
type Gres struct {
	// Devices has the device behind each GPU that gres.conf names, or NoCard.
	Devices []int
	// NamesAll says that gres.conf names every card that Slurm gives to jobs, so any other card is left out
	// on purpose. It is false where that cannot be told from a mistake.
	NamesAll bool
	// NVIDIA is how many of the GPUs in Gres= should be NVIDIA's.
	NVIDIA int
	// Misnamed is a GRES that has the file of a card, but is not named gpu.
	Misnamed string
}

// NoCard stands for a GPU whose files lead to no /dev/nvidiaN.
const NoCard = -1

// readGres compares gres.conf with /dev on the host under root. AutoDetect does not matter here:
// once File= has named as many GPUs as Gres= counts, Slurm ignores the other cards that it detects.
func readGres(root string, node slurmconf.Node, files Files) (gres Gres) {
	conf, count, dev := node.GresConf, node.Count("gpu"), statDevices(root, files.Devices)
	isClear := conf.Err == nil && len(conf.Files) == count
	gres.NVIDIA = count
	for _, paths := range conf.Files {
		found := dev.behind(paths)
		gres.Devices = append(gres.Devices, found.device)
		isClear = isClear && !found.isUnclear
		if found.device == NoCard && !found.mayCome {
			gres.NVIDIA--
		}
	}
	for _, other := range conf.Others {
		if dev.behind(other.Files).device != NoCard {
			gres.Misnamed, isClear = other.Name, false
		}
	}
	if count == 0 {
		gres.Devices, isClear = nil, true
	}
	detectsOtherVendor := conf.Files == nil && len(files.Others) > 0 && !files.HasNVIDIA
	if !node.Listed || detectsOtherVendor || gres.NVIDIA < 0 {
		gres.NVIDIA = 0
	}
	gres.NamesAll = isClear && node.Listed && !node.Dynamic
	return gres
}

// deviceFiles is what stat(2) says of each /dev/nvidiaN on the host under root.
type deviceFiles struct {
	root string
	info map[int]unix.Stat_t
}

func statDevices(root string, devices []int) deviceFiles {
	dev := deviceFiles{root, map[int]unix.Stat_t{}}
	for _, device := range devices {
		var info unix.Stat_t
		if unix.Stat(root+nvidia.Path(device), &info) == nil {
			dev.info[device] = info
		}
	}
	return dev
}

// target is what the files of one GPU in gres.conf lead to.
type target struct {
	device    int  // or NoCard
	isUnclear bool // a file is missing, or the files lead to an NVIDIA card but not to its /dev/nvidiaN
	mayCome   bool // they may lead to a /dev/nvidiaN once the driver is up
}

// behind compares device numbers, as the device cgroup does. A file's name does not matter.
func (dev deviceFiles) behind(paths []string) target {
	found, isNVIDIAs := target{device: NoCard}, false
	for _, path := range paths {
		found.mayCome = found.mayCome || strings.Contains(path, "nvidia")
		var info unix.Stat_t
		if err := unix.Stat(dev.root+path, &info); err != nil {
			found.isUnclear = true
			found.mayCome = found.mayCome || !strings.HasPrefix(path, "/dev/dri/")
			continue
		}
		for device, its := range dev.info {
			if its.Dev == info.Dev && its.Ino == info.Ino || its.Rdev == info.Rdev && its.Rdev != 0 {
				found.device = device
			}
		}
		isNVIDIAs = isNVIDIAs || found.device == NoCard && dev.isDRIOfNVIDIA(path)
	}
	found.isUnclear = found.isUnclear || isNVIDIAs && found.device == NoCard
	return found
}

// isDRIOfNVIDIA reports whether a path leads to an NVIDIA card's file in /dev/dri.
func (dev deviceFiles) isDRIOfNVIDIA(path string) bool {
	file, _ := filepath.EvalSymlinks(dev.root + path)
	return isMadeByNVIDIA(dev.root + "/sys/class/drm/" + filepath.Base(file) + "/device")
}
