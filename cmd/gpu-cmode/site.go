package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/slurmconf"
)

// site is the configuration that Slurm gives the plugin on this host.
type site struct {
	slurm    *slurmconf.Conf // nil with --plugstack on a host whose slurm.conf is out of reach
	slurmErr error
	path     string // of plugstack.conf
	stack    slurmconf.Stack
	ours     []slurmconf.Plugin
}

func findSite(plugstack string) (*site, error) {
	s := &site{path: plugstack}
	s.slurm, s.slurmErr = slurmconf.Load(os.Getenv("SLURM_CONF"))
	switch {
	case plugstack != "":
		if _, err := os.Stat(plugstack); err != nil {
			return nil, err
		}
	case s.slurmErr != nil:
		return nil, fmt.Errorf("%w, or use --plugstack", s.slurmErr)
	default:
		s.path = s.slurm.Plugstack()
	}
	var err error
	if s.stack, err = slurmconf.ReadPlugstack(s.path); err != nil {
		return nil, err
	}
	for _, plugin := range s.stack.Plugins {
		if name := filepath.Base(plugin.Path); strings.Contains(name, "gpu_cmode") && strings.Contains(name, ".so") {
			s.ours = append(s.ours, plugin)
		}
	}
	if len(s.ours) == 0 {
		hints := append([]string{`add the line "required gpu_cmode.so"`}, s.stack.Ignored...)
		return nil, fmt.Errorf("%s does not list the plugin: %s", s.path, strings.Join(hints[:min(len(hints), 3)], "; "))
	}
	return s, nil
}

func (s *site) settings() (cmode.Settings, error) {
	settings, err := cmode.ParseSettings(s.ours[0].Args)
	if err != nil {
		err = fmt.Errorf("%w (%s)", err, s.ours[0].Where)
	}
	return settings, err
}
