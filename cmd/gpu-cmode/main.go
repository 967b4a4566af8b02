// Command gpu-cmode shows, resets and checks the compute modes of a node's GPUs.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
)

const usage = `usage: gpu-cmode [--plugstack FILE] COMMAND

  status [--json]  show each GPU's compute mode and who holds it
  reset            put each GPU into its job's mode, or else the site's default
  check [--node-only | --config-only]
                   say why jobs would fail or get the wrong mode; change nothing
                   (--node-only: a fault of the shared configuration is a warning;
                   --config-only: look at plugstack.conf and the plugin, not at the GPUs)
  enable [KEY=VALUE...]
                   add the plugin to plugstack.conf, or change these keys of its line;
                   KEY= takes a key out
  disable          take the plugin out of plugstack.conf

  --plugstack FILE  read this plugstack.conf, not the one that Slurm uses
  --version, --help

Exit status: 0 done, 1 failed or found a fault, 2 bad usage. See gpu-cmode(8).
`

var version = "unknown" // set by the Makefile

type options struct {
	command    string
	args       []string
	plugstack  string
	json       bool
	nodeOnly   bool
	configOnly bool
	version    bool
}

func parseOptions(args []string) (options, error) {
	var o options
	flags := flag.NewFlagSet("gpu-cmode", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&o.plugstack, "plugstack", "", "")
	flags.BoolVar(&o.json, "json", false, "")
	flags.BoolVar(&o.nodeOnly, "node-only", false, "")
	flags.BoolVar(&o.configOnly, "config-only", false, "")
	flags.BoolVar(&o.version, "version", false, "")
	parse := func(words []string) error {
		err := flags.Parse(words)
		if err == nil || errors.Is(err, flag.ErrHelp) {
			return err
		}
		const choices = "--json, --node-only, --config-only or --plugstack FILE"
		last := max(len(words)-flags.NArg()-1, 0) // the word at which it has stopped
		return fmt.Errorf("cannot use the option %.64q: give %s", words[last], choices)
	}
	err := parse(args)
	if o.command = flags.Arg(0); err == nil && o.command != "" {
		err = parse(flags.Args()[1:])
		o.args = flags.Args()
	}
	switch {
	case err != nil || o.version:
	case o.command == "":
		err = errors.New("no command: use status, reset, check, enable or disable")
	case commands[o.command] == nil:
		err = fmt.Errorf("unknown command %.64q: use status, reset, check, enable or disable", o.command)
	case len(o.args) > 0 && o.command != "enable":
		err = fmt.Errorf("unexpected argument %.64q", flags.Arg(0))
	case o.json && o.command != "status":
		err = errors.New("only status takes --json")
	case (o.nodeOnly || o.configOnly) && o.command != "check":
		err = errors.New("only check takes --node-only or --config-only")
	case o.nodeOnly && o.configOnly:
		err = errors.New("give --node-only or --config-only, not both")
	}
	return o, err
}

// Each command returns its faults, which make the exit status 1.
var commands = map[string]func(options) []error{
	"status": status, "reset": reset, "check": check, "enable": enable, "disable": disable,
}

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
