package slurmconf

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
)

// usualPaths are where builds of Slurm look for slurm.conf; the last is the copy that a
// configless node keeps.
var usualPaths = []string{
	"/etc/slurm/slurm.conf",
	"/etc/slurm-llnl/slurm.conf",
	"/usr/local/etc/slurm.conf",
	"/run/slurm/conf/slurm.conf",
}

// Conf is slurm.conf.
type Conf struct {
	path  string
	lines file
}

// Load reads slurm.conf at path or, if that is empty, from the usual places.
func Load(path string) (*Conf, error) {
	for _, usual := range usualPaths {
		if _, err := os.Stat(usual); path == "" && err == nil {
			path = usual
		}
	}
	if path == "" {
		return nil, errors.New("cannot find slurm.conf: set SLURM_CONF")
	}
	lines, err := readInto(nil, path, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot read slurm.conf: %w", err)
	}
	return &Conf{path, lines}, nil
}

// Plugstack returns the path of plugstack.conf.
func (c *Conf) Plugstack() string {
	return beside(c.path, cmp.Or(c.lines.get("plugstackconfig"), "plugstack.conf"))
}

// Get returns the value of a key, which must be in lower case.
func (c *Conf) Get(key string) string { return c.lines.get(key) }

// Lists reports whether a key's comma list holds an item, in any letter case.
func (c *Conf) Lists(key, item string) bool { return lists(c.Get(key), item) }

// lists compares the names in a list such as "gpu:a100:4,shard:8".
func lists(list, name string) bool {
	for item := range strings.SplitSeq(list, ",") {
		if item, _, _ = strings.Cut(item, ":"); strings.EqualFold(item, name) {
			return true
		}
	}
	return false
}

// NodeOf returns the name of the node that runs on a host, or "" if slurm.conf has none.
func (c *Conf) NodeOf(hostname string) string {
	short, _, _ := strings.Cut(hostname, ".")
	for _, l := range c.lines {
		names := expand(l["nodename"])
		for i, host := range expand(cmp.Or(l["nodehostname"], l["nodename"])) {
			if (host == hostname || host == short) && i < len(names) {
				return names[i]
			}
		}
	}
	return ""
}

// gres returns a node's Gres list, or false if slurm.conf does not have the node.
func (c *Conf) gres(node string) (string, bool) {
	inherited := ""
	for _, l := range c.lines {
		gres, ok := l["gres"]
		if !ok {
			gres = inherited
		}
		if strings.EqualFold(l["nodename"], "default") {
			inherited = gres
		} else if name, ok := l["nodename"]; ok && slices.Contains(expand(name), node) {
			return gres, true
		}
	}
	return "", false
}

// HasGres reports whether slurm.conf gives a node a kind of GRES.
func (c *Conf) HasGres(node, kind string) bool {
	gres, _ := c.gres(node)
	return lists(gres, kind)
}

// MayShareGPUs is true unless slurm.conf shows that a node has neither shard nor mps.
func (c *Conf) MayShareGPUs(node string) bool {
	gres, known := c.gres(node)
	if !known {
		gres = c.Get("grestypes")
	}
	return lists(gres, "shard") || lists(gres, "mps")
}

// sibling reads a file that lies beside slurm.conf, and may be absent.
func (c *Conf) sibling(name string) (file, error) {
	path := beside(c.path, name)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return readInto(file{{"clustername": c.Get("clustername")}}, path, 0)
}

// ConstrainsDevices reports whether Slurm fences a job's devices.
func (c *Conf) ConstrainsDevices() (bool, error) {
	cgroup, err := c.sibling("cgroup.conf")
	on := slices.Contains([]string{"yes", "true", "up", "1"}, strings.ToLower(cgroup.get("constraindevices")))
	return on && (c.Lists("taskplugin", "task/cgroup") || c.Lists("taskplugin", "cgroup")), err
}

// GPUFiles returns the device files that gres.conf gives a node's GPUs, and whether Slurm
// also detects that node's NVIDIA GPUs by itself.
func (c *Conf) GPUFiles(node string) (files []string, detects bool, err error) {
	gres, err := c.sibling("gres.conf")
	everywhere, here := "", ""
	for _, l := range gres {
		name, named := l["nodename"]
		switch {
		case !named:
			everywhere = cmp.Or(l["autodetect"], everywhere)
		case slices.Contains(expand(name), node):
			here = cmp.Or(l["autodetect"], here)
		default:
			continue
		}
		if list := cmp.Or(l["file"], l["files"], l["multiplefiles"]); list != "" && strings.EqualFold(l["name"], "gpu") {
			files = append(files, expand(list)...)
		}
	}
	detect := cmp.Or(here, everywhere)
	return files, lists(detect, "nvml") || lists(detect, "nvidia") || lists(detect, "full"), err
}
