package slurmconf

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
)

// resource is one entry of a node's Gres=.
type resource struct {
	name      string
	noConsume bool
	count     int
}

// parseGres reads a list such as "gpu:a100:4(S:0,1),gpumem:no_consume:24G".
func parseGres(text string) (list []resource) {
	for entry := range strings.SplitSeq(withoutSockets(strings.ToLower(text)), ",") {
		fields := strings.Split(entry, ":")
		count := parseCount(fields[len(fields)-1])
		list = append(list, resource{fields[0], slices.Contains(fields, "no_consume"), count})
	}
	return list
}

// withoutSockets drops what stands in parentheses, which Slurm ignores.
func withoutSockets(text string) string {
	before, rest, found := strings.Cut(text, "(")
	if !found {
		return text
	}
	_, after, _ := strings.Cut(rest, ")")
	return before + withoutSockets(after)
}

// parseCount reads "4" or "2k". Anything else is a name or a type, and so counts as one.
func parseCount(text string) int {
	digits := strings.TrimRight(text, "kmgtpib")
	count, err := strconv.Atoi(digits)
	if err != nil {
		return 1
	}
	if unit := text[len(digits):]; unit != "" {
		count <<= 10 * (1 + strings.IndexByte("kmgtp", unit[0]))
	}
	return count
}

// GresConf is what gres.conf says about one node's GPUs.
type GresConf struct {
	Files       [][]string // each GPU's device files
	Others      []Named    // the lines of any other GRES, except those that share GPUs
	AutoDetect  string     // in lower case; empty if it is off
	HasTopology bool       // they have a Type= or Cores=, or Slurm detects those
	EnvUUID     bool       // Flags=env_uuid: Slurm puts the UUIDs that it has detected into CUDA_VISIBLE_DEVICES
	NoDevices   bool       // File= names plain files. Slurm then sets no variable for the GPUs, and denies none.
	Missing     bool       // there is no such file
	Err         error      // why the file cannot be read
}

// Named is a line of gres.conf.
type Named struct {
	Name  string
	Files []string
}

func (c *Conf) gresConf(node string, count int) (g GresConf) {
	file, err := c.readBeside("gres.conf")
	g.Missing = errors.Is(err, fs.ErrNotExist)
	if !g.Missing {
		g.Err = err
	}
	everywhere, here, flags := c.Get("autodetect"), "", ""
	for _, l := range file.lines {
		switch {
		case l.Get("nodename") == "":
			everywhere = cmp.Or(l.Get("autodetect"), everywhere)
		case slices.Contains(l.Names("nodename"), node):
			here = cmp.Or(l.Get("autodetect"), here)
		default:
			continue
		}
		switch each := slices.Concat(l.Names("file"), l.Names("files")); strings.ToLower(l.Get("name")) {
		case "", "shard", "mps":
		case "gpu":
			for _, file := range each {
				g.Files = append(g.Files, []string{file})
			}
			if files := l.Names("multiplefiles"); l.Get("multiplefiles") != "" {
				g.Files = append(g.Files, files)
			}
			flags += strings.ToLower(l.Get("flags")) + ","
			g.HasTopology = g.HasTopology || cmp.Or(l.Get("type"), l.Get("cores"), l.Get("cpus")) != ""
		default:
			g.Others = append(g.Others, Named{l.Get("name"), append(each, l.Names("multiplefiles")...)})
		}
	}
	if detect := strings.ToLower(cmp.Or(here, everywhere)); detect != "off" {
		g.AutoDetect = detect
	}
	g.HasTopology = g.HasTopology || g.AutoDetect != ""
	g.EnvUUID = strings.Contains(flags, "env_uuid") && g.AutoDetect != ""
	g.NoDevices = arePlainFiles(g.Files) && len(g.Files) >= count
	return g
}

// arePlainFiles reports whether the GPUs have files, all of which exist and are no devices.
func arePlainFiles(gpus [][]string) bool {
	for _, path := range slices.Concat(gpus...) {
		if info, err := os.Stat(path); err != nil || info.Mode()&fs.ModeDevice != 0 {
			return false
		}
	}
	return len(gpus) > 0
}
