package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gpu_cmode/internal/slurmconf"
)

// checkReachesConfiglessNodes is for the controller. A node that does not get the plugin's line
// runs every request in the wrong mode, and says nothing.
func (c *checker) checkReachesConfiglessNodes() {
	if !c.sendsConfig() {
		return
	}
	unsent := slices.DeleteFunc(slices.Clone(c.ours[0].Includes), slurmconf.IsSent)
	if path := c.conf.Plugstack(); path != filepath.Join(c.conf.Directory(), "plugstack.conf") {
		unsent = append(unsent, path)
	}
	for _, name := range unsent {
		// Outside Slurm's own directory, it may be on a file system that the nodes share.
		dir := c.conf.Directory()
		isInside := strings.HasPrefix(name, dir+"/") || strings.HasPrefix(followLinks(name), followLinks(dir)+"/")
		if filepath.IsAbs(name) && !isInside {
			warn("Slurm does not send %s to configless nodes: see that they have it", name)
		} else {
			c.siteFault("Slurm does not send %s, so configless nodes would run without the plugin: "+
				"move %s into %s/plugstack.conf", name, c.ours[0].Where(), dir)
		}
	}
}

// sendsConfig reports whether this host is the controller of a configless cluster.
func (s *site) sendsConfig() bool {
	if s.conf == nil || !s.conf.Lists("slurmctldparameters", "enable_configless") {
		return false
	}
	host, _ := os.Hostname()
	short, _, _ := strings.Cut(host, ".")
	controllers := slices.Concat(s.conf.Names("slurmctldhost"), s.conf.Names("controlmachine"))
	return slices.ContainsFunc(controllers, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "(") // as in ctl1(10.0.0.1)
		return name == host || name == short
	})
}
