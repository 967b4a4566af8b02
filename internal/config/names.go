package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"gpu_cmode/internal/slurmconf"
)

// NamesNodes reports whether the settings differ by node.
func (s Settings) NamesNodes() bool { return s.named > 0 }

// UnknownNames returns a warning for each key that names a node or a partition that slurm.conf lacks.
func (s Settings) UnknownNames(conf *slurmconf.Conf) (warnings []string) {
	look := func(key, kind string, named, known []string) {
		isKnown := map[string]bool{}
		for _, name := range known {
			isKnown[name] = true
		}
		unknown := slices.DeleteFunc(named, func(name string) bool { return isKnown[name] })
		if len(unknown) == 0 {
			return
		}
		var quoted []string
		for _, name := range unknown[:min(len(unknown), maxUnknown)] {
			quoted = append(quoted, Quote(name))
		}
		if len(unknown) > maxUnknown {
			quoted = append(quoted, fmt.Sprintf("%d more", len(unknown)-maxUnknown))
		}
		const format = "%s= names %s, but slurm.conf has no such %s: check the spelling and the letter case"
		warnings = append(warnings, fmt.Sprintf(format, key, strings.Join(quoted, ", "), kind))
	}
	if !conf.MayHaveDynamicNodes() {
		nodes := conf.Names("nodename")
		look("node_default", "node", slices.Sorted(maps.Keys(s.nodes)), nodes)
		look("node_allow", "node", slices.Sorted(maps.Keys(s.allowOn)), nodes)
	}
	look("partition_default", "partition", slices.Sorted(maps.Keys(s.Partitions)), conf.Names("partitionname"))
	return warnings
}

const maxUnknown = 5
