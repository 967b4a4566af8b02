// Command gpu-cmode shows, resets and checks the compute modes of a node's GPUs.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"gpu_cmode/cmode"
	"gpu_cmode/nvml"
)

const usage = `usage: gpu-cmode [--plugstack FILE] COMMAND

  status [--json]  show each GPU's compute mode and who holds it
  reset            put each GPU that no job holds into the site's default mode
  check            say why jobs that ask for a mode would fail; change nothing

  --plugstack FILE  read this plugstack.conf, not the one that Slurm uses
  --version, --help

Exit status: 0 done, 1 failed or found a fault, 2 bad usage. See gpu-cmode(8).
`

var version = "unknown" // set by the Makefile

type options struct {
	command   string
	plugstack string
	json      bool
	version   bool
}

func parseOptions(args []string) (options, error) {
	var o options
	flags := flag.NewFlagSet("gpu-cmode", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&o.plugstack, "plugstack", "", "")
	flags.BoolVar(&o.json, "json", false, "")
	flags.BoolVar(&o.version, "version", false, "")
	err := flags.Parse(args)
	if o.command = flags.Arg(0); err == nil && o.command != "" {
		err = flags.Parse(flags.Args()[1:])
	}
	switch {
	case err != nil || o.version:
	case o.command == "":
		err = errors.New("no command: use status, reset or check")
	case commands[o.command] == nil:
		err = fmt.Errorf("unknown command %.64q: use status, reset or check", o.command)
	case flags.NArg() > 0:
		err = fmt.Errorf("unexpected argument %.64q", flags.Arg(0))
	case o.json && o.command != "status":
		err = errors.New("only status takes --json")
	}
	return o, err
}

// Each command returns its faults, which make the exit status 1.
var commands = map[string]func(options) []error{"status": status, "reset": reset, "check": check}

func main() {
	o, err := parseOptions(os.Args[1:])
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Print(usage)
	case err != nil:
		complain(err.Error() + " (see gpu-cmode --help)")
		os.Exit(2)
	case o.version:
		fmt.Println("gpu-cmode", version)
	default:
		faults := commands[o.command](o)
		for _, fault := range faults {
			complain(fault.Error())
		}
		if len(faults) > 0 {
			os.Exit(1)
		}
	}
}

func complain(text string) { fmt.Fprintln(os.Stderr, "gpu_cmode:", text) }

func newNode(settings cmode.Settings, driver *nvml.Driver) *cmode.Node {
	return cmode.NewNode("", settings, driver, func(change string) { fmt.Println(change) })
}

// openNode is the start of status and reset.
func openNode(o options) (*cmode.Node, error) {
	if os.Geteuid() != 0 {
		return nil, fmt.Errorf("%s must be run as root", o.command)
	}
	site, err := findSite(o.plugstack)
	if err != nil {
		return nil, err
	}
	settings, err := site.settings()
	return newNode(settings, &nvml.Driver{}), err
}

func reset(o options) []error {
	node, err := openNode(o)
	if err != nil {
		return []error{err}
	}
	gpus, err := node.Reset()
	return faultsOf(node, gpus, err)
}

// faultsOf collects the errors of Status or Reset. A host without GPUs needs no driver.
func faultsOf(node *cmode.Node, gpus []cmode.Status, err error) (faults []error) {
	if errors.Is(err, nvml.ErrNoDriver) {
		if devices, _ := node.Devices(); len(devices) == 0 {
			return nil
		}
	}
	if err != nil {
		return []error{err}
	}
	for _, gpu := range gpus {
		if gpu.Err != nil {
			faults = append(faults, gpu.Err)
		}
	}
	return faults
}
