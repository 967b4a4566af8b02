package slurmconf

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Conf is slurm.conf, or a file of the same syntax, with its includes in place.
type Conf struct {
	path  string
	lines []map[string]string // with the keys in lower case
}

// Load reads slurm.conf at path or, if that is empty, where builds of Slurm look for it.
func Load(path string) (*Conf, error) {
	for _, usual := range []string{"/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf"} {
		if _, err := os.Stat(usual + "/slurm.conf"); path == "" && err == nil {
			path = usual + "/slurm.conf"
		}
	}
	if path == "" {
		return nil, errors.New("cannot find slurm.conf: set SLURM_CONF")
	}
	c := &Conf{path: path}
	if err := c.read(path, 0); err != nil {
		return nil, fmt.Errorf("cannot read slurm.conf: %w", err)
	}
	return c, nil
}

// Beside reads a file in slurm.conf's folder, such as gres.conf. It returns its lines.
func (c *Conf) Beside(name string) ([]map[string]string, error) {
	other := &Conf{c.path, []map[string]string{{"clustername": c.Get("clustername")}}}
	err := other.read(beside(c.path, name), 0)
	return other.lines, err
}

// Plugstack returns the path of plugstack.conf.
func (c *Conf) Plugstack() string {
	return beside(c.path, cmp.Or(c.Get("plugstackconfig"), "plugstack.conf"))
}

// Get returns the last value of a key, which must be in lower case.
func (c *Conf) Get(key string) (value string) {
	for _, l := range c.lines {
		value = cmp.Or(l[key], value)
	}
	return value
}

// Lists reports whether a key's comma list holds an item, in any letter case.
func (c *Conf) Lists(key, item string) bool {
	return slices.Contains(strings.Split(strings.ToLower(c.Get(key)), ","), strings.ToLower(item))
}

// NodeOf returns the name of the node that runs on a host, or "" if slurm.conf has none.
func (c *Conf) NodeOf(hostname string) string {
	short, _, _ := strings.Cut(hostname, ".")
	for _, l := range c.lines {
		names, hosts := Expand(l["nodename"]), Expand(cmp.Or(l["nodehostname"], l["nodename"]))
		if i := max(slices.Index(hosts, hostname), slices.Index(hosts, short)); i >= 0 && i < len(names) {
			return names[i]
		}
	}
	return ""
}

// Node is what Slurm's configuration says about one node. The zero value knows nothing.
type Node struct {
	Listed                 bool   // slurm.conf has it, so it is not a dynamic node
	Gres                   string // as in "gpu:a100:4,shard:8"; for a dynamic node, GresTypes
	Constrained            bool   // Slurm is told to fence devices
	StepLimit, EpilogLimit time.Duration
}

// Node describes a node. Its limits are those after which Slurm drains it; 0 is none.
func (c *Conf) Node(name string) Node {
	seconds := func(text string) time.Duration {
		n, _ := strconv.ParseUint(text, 10, 16)
		return time.Duration(n) * time.Second
	}
	lines, _ := c.Beside("cgroup.conf")
	constrain := strings.ToLower((&Conf{lines: lines}).Get("constraindevices"))
	node := Node{
		Gres:        c.Get("grestypes"),
		Constrained: slices.Contains([]string{"yes", "true", "up", "1"}, constrain) && strings.Contains(c.Get("taskplugin"), "cgroup"),
		StepLimit:   seconds(cmp.Or(c.Get("unkillablesteptimeout"), "60")),
		EpilogLimit: seconds(cmp.Or(c.Get("epilogtimeout"), c.Get("prologepilogtimeout"))),
	}
	inherited := ""
	for _, l := range c.lines {
		if strings.EqualFold(l["nodename"], "default") {
			inherited = cmp.Or(l["gres"], inherited)
		} else if l["nodename"] != "" && slices.Contains(Expand(l["nodename"]), name) {
			node.Listed, node.Gres = true, cmp.Or(l["gres"], inherited)
		}
	}
	return node
}

// NoConsume reports whether the node has a GRES of which Slurm gives a step no list.
func (n Node) NoConsume() bool { return strings.Contains(strings.ToLower(n.Gres), ":no_consume") }

// MayShareGPUs reports whether the node may have a GRES by which jobs share a GPU.
func (n Node) MayShareGPUs() bool { return n.Gres == "" || n.Count("shard")+n.Count("mps") > 0 }

// Count returns how many of a kind of GRES the node has. Without Listed, 0 is none and
// any other number is perhaps some.
func (n Node) Count(kind string) (count int) {
	for item := range strings.SplitSeq(strings.ToLower(n.Gres), ",") {
		if fields := strings.Split(item, ":"); fields[0] == kind {
			number, err := strconv.Atoi(fields[len(fields)-1])
			if count += number; err != nil {
				count++
			}
		}
	}
	return count
}
