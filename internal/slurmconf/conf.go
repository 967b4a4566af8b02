package slurmconf

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Conf is slurm.conf, or a file of the same syntax, with its includes in place.
type Conf struct {
	path   string
	lines  []Line
	values map[string]string // each key's last
	budget budget

	constrained bool // cgroup.conf has ConstrainDevices=yes
}

// ErrNoConf is Load's error on a host that has no slurm.conf, such as a configless submit host.
var ErrNoConf = errors.New("cannot find slurm.conf: set SLURM_CONF")

func newConf(path, cluster string) *Conf {
	return &Conf{path: path, values: map[string]string{"clustername": cluster}, budget: budget{maxBytes: maxConfBytes}}
}

// Load reads slurm.conf at path or, if that is empty, where builds of Slurm look for it.
func Load(path string) (*Conf, error) {
	for _, usual := range []string{"/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf"} {
		if _, err := os.Stat(usual + "/slurm.conf"); path == "" && err == nil {
			path = usual + "/slurm.conf"
		}
	}
	if path == "" {
		return nil, ErrNoConf
	}
	c := newConf(path, "")
	if err := c.read(path, 0); err != nil {
		return nil, fmt.Errorf("cannot read slurm.conf: %w", err)
	}
	cgroups, err := c.readBeside("cgroup.conf") // which a site need not have
	if errors.As(err, new(LimitError)) {
		return nil, fmt.Errorf("cannot read cgroup.conf: %w", err)
	}
	constrainDevices := strings.ToLower(cgroups.Get("constraindevices"))
	c.constrained = slices.Contains([]string{"yes", "true", "up", "1"}, constrainDevices)
	return c, nil
}

func (c *Conf) readBeside(name string) (*Conf, error) {
	other := newConf(c.path, c.Get("clustername"))
	return other, other.read(beside(c.path, name), 0)
}

// Plugstack returns the path of plugstack.conf.
func (c *Conf) Plugstack() string {
	return beside(c.path, cmp.Or(c.Get("plugstackconfig"), "plugstack.conf"))
}

// Directory returns the directory of slurm.conf.
func (c *Conf) Directory() string { return filepath.Dir(c.path) }

// Get returns the last value of a key, which must be in lower case.
func (c *Conf) Get(key string) string { return c.values[key] }

// Lists reports whether a key's comma list holds an item, in any letter case.
func (c *Conf) Lists(key, item string) bool {
	return slices.Contains(strings.Split(strings.ToLower(c.Get(key)), ","), strings.ToLower(item))
}

// Names returns the names of all nodes, for "nodename", or of all partitions, for "partitionname".
func (c *Conf) Names(key string) (names []string) {
	for _, l := range c.lines {
		if listed := l.Names(key); listed != nil {
			names = append(names, listed...)
		} else if l.Get(key) != "" {
			names = append(names, l.Get(key))
		}
	}
	return slices.DeleteFunc(names, func(name string) bool { return strings.EqualFold(name, "default") })
}

// MayHaveDynamicNodes reports whether Slurm has room for nodes that slurm.conf does not list.
func (c *Conf) MayHaveDynamicNodes() bool { return c.Get("maxnodecount") != "" }

// NodeOf returns the name of the node that runs on a host, or "" if slurm.conf has none.
// Like slurmd, it takes the node on "localhost" if no other fits.
func (c *Conf) NodeOf(hostname string) string {
	short, _, _ := strings.Cut(hostname, ".")
	for _, host := range []string{short, hostname, "localhost"} {
		for _, l := range c.lines {
			names, hosts := l.Names("nodename"), l.Names("nodehostname")
			if hosts == nil {
				hosts = names
			}
			if i := slices.Index(hosts, host); i >= 0 && i < len(names) {
				return names[i]
			}
		}
	}
	return ""
}
