package inventory

import (
	"io/fs"
	"os"
	"slices"
	"strings"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// Files is the device files of a node's GPUs.
type Files struct {
	Devices   []int    // the N of each /dev/nvidiaN, in order
	Others    []string // the files through which GPUs of other vendors are used
	HasNVIDIA bool     // the kernel sees an NVIDIA card, with or without its driver
	Err       error    // why /dev cannot be listed
}

// ListFiles looks into /dev on the host under root.
func ListFiles(root string) (files Files) {
	for _, pattern := range []string{"kfd", "dri/renderD*"} {
		matches, _ := fs.Glob(os.DirFS(root+"/dev"), pattern)
		for _, match := range matches {
			files.Others = append(files.Others, "/dev/"+match)
		}
	}
	files.Devices, files.Err = rundir.Numbered(root+"/dev", "nvidia")
	files.HasNVIDIA = len(files.Devices) > 0 || busHasNVIDIA(root)
	return files
}

// Paths returns the files in the order of an Answer.
func (f Files) Paths() []string { return append(nvidia.Paths(f.Devices), f.Others...) }

func busHasNVIDIA(root string) bool {
	const displayController = "0x03"
	cards, _ := os.ReadDir(root + "/sys/bus/pci/devices")
	return slices.ContainsFunc(cards, func(card fs.DirEntry) bool {
		dir := root + "/sys/bus/pci/devices/" + card.Name()
		class, _ := os.ReadFile(dir + "/class")
		return strings.HasPrefix(string(class), displayController) && isMadeByNVIDIA(dir)
	})
}

// isMadeByNVIDIA reads a PCI device's directory in /sys.
func isMadeByNVIDIA(dir string) bool {
	vendor, _ := os.ReadFile(dir + "/vendor")
	return strings.TrimSpace(string(vendor)) == "0x10de"
}
