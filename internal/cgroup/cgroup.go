// Package cgroup finds the directory of a cgroup. A site can mount a hierarchy anywhere, and a
// container may see only a branch of it.
package cgroup

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Mounts is the text of /proc/self/mountinfo.
type Mounts string

// ReadMounts returns this process's, on the host whose "/" is at root.
func ReadMounts(root string) Mounts {
	text, _ := os.ReadFile(root + "/proc/self/mountinfo") // without it, no cgroup is found
	return Mounts(text)
}

var unescape = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace

// Find returns the directory of a cgroup and the mount point above it, or "" if the cgroup does not
// exist. The path is as in /proc/self/cgroup, and the controller is empty on cgroup v2.
func (m Mounts) Find(controller, path string) (dir, mountPoint string) {
	path = filepath.Join("/", path) + "/"
	// Backwards, since a later mount hides an earlier one. A line is, for example:
	// 30 25 0:26 /branch /mnt/freezer rw,relatime shared:9 - cgroup none rw,freezer
	for _, line := range slices.Backward(strings.Split(string(m), "\n")) {
		before, after, _ := strings.Cut(line, " - ")
		mount, system := strings.Split(before, " "), strings.Split(after, " ")
		if len(mount) < 6 || len(system) < 3 || !strings.HasPrefix(mount[5], "rw") {
			continue
		}
		isV1 := system[0] == "cgroup" && slices.Contains(strings.Split(system[2], ","), controller)
		isV2 := system[0] == "cgroup2" && controller == ""
		below, inBranch := strings.CutPrefix(path, strings.TrimSuffix(unescape(mount[3]), "/")+"/")
		if !inBranch || !isV1 && !isV2 {
			continue
		}
		dir = filepath.Join(unescape(mount[4]), below)
		if _, err := os.Stat(dir); err == nil {
			return dir, unescape(mount[4])
		}
	}
	return "", ""
}
