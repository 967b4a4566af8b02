package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/slurmconf"
)

// change is what enable would do.
type change struct {
	*site              // whose first line of ours is the new one
	old, line string   // old is empty if the plugin is not listed yet
	replaced  []string // the old arguments that the new line lacks
}

func planChange(o options) (c change, err error) {
	if c.site, err = readSite(o.plugstack); err != nil {
		return c, err
	}
	if len(c.ours) > 0 {
		c.old = lineOf(c.ours[0])
	} else if c.ours, err = installedPlugin(c.path); err != nil {
		return c, err
	}
	oldArgs := strings.Fields(strings.Join(c.ours[0].Args, " "))
	if c.ours[0].Args, err = mergeArguments(c.ours[0].Args, o.args); err != nil {
		return c, err
	}
	c.line = lineOf(c.ours[0])
	c.replaced = slices.DeleteFunc(oldArgs, func(arg string) bool { return slices.Contains(c.ours[0].Args, arg) })

	var bad config.BadArgument
	if _, err := config.Parse(c.ours[0].Args); errors.As(err, &bad) && slices.Contains(o.args, bad.Text) {
		return c, fmt.Errorf("%s; %s is unchanged", bad.WithoutFile(), c.ours[0].File)
	}
	return c, nil
}

// enable adds the plugin's line to plugstack.conf, or changes its arguments, once it knows that the new line works.
func enable(o options) []error {
	c, err := planChange(o)
	if err != nil {
		return []error{err}
	}
	if faults := c.check(); faults != nil {
		return faults
	}
	if checked := c.line; c.line != c.old {
		if err := c.lockStack(lockTimeout); err != nil {
			return []error{err}
		}
		// Another host may have changed the file meanwhile.
		if c, err = planChange(o); err != nil {
			return []error{err}
		}
		if c.line != checked {
			if faults := c.check(); faults != nil {
				return faults
			}
		}
	}
	verb := "unchanged in"
	if c.line != c.old {
		verb = "written to"
		edit := func(text string) (string, error) { return c.withLine(text, c.old, c.line) }
		if err := editFile(c.ours[0].File, edit); err != nil {
			return []error{err}
		}
	}
	fmt.Printf("%s %s: %s\n", verb, c.ours[0].File, c.line)
	if len(c.replaced) > 0 {
		fmt.Println("replaced:", strings.Join(c.replaced, " "))
	}
	settings, _ := c.settings() // c.check has reported any error
	printTodo(todoAfterEnable(c.hostFacts(), settings))
	return nil
}

// disable takes the plugin's line out.
func disable(o options) []error {
	site, err := readSite(o.plugstack)
	if err == nil && len(site.ours) > 0 {
		if err := site.lockStack(lockTimeout); err != nil {
			return []error{err}
		}
		site, err = readSite(o.plugstack) // another host may have changed it meanwhile
	}
	if err != nil {
		return []error{err}
	}
	if len(site.ours) == 0 {
		fmt.Println(site.path, "does not list the plugin")
	}
	for _, plugin := range site.ours {
		var removed []string // none, if an earlier turn has edited the same file
		err := editFile(plugin.File, func(text string) (rest string, _ error) {
			rest, removed = site.withoutOurLines(text)
			return rest, nil
		})
		if err != nil {
			return []error{err}
		}
		for _, line := range removed {
			fmt.Printf("removed from %s: %s\n", plugin.File, line)
		}
	}
	printTodo(todoAfterDisable(site.hostFacts()))
	return nil
}

// lineOf leaves out the CR of a Windows line end.
func lineOf(plugin slurmconf.Plugin) string {
	keyword := "optional"
	if plugin.Required {
		keyword = "required"
	}
	return strings.TrimSpace(strings.Join(append([]string{keyword, plugin.Path}, plugin.Args...), " "))
}

// mergeArguments puts the given arguments in the place of all those with the same keys.
// An argument with no value only takes its key out.
func mergeArguments(old, given []string) (merged []string, err error) {
	keyOf := func(arg string) string {
		key, _, _ := strings.Cut(arg, "=")
		return strings.ToLower(key)
	}
	hasKey := func(args []string, key string) bool {
		return slices.ContainsFunc(args, func(arg string) bool { return keyOf(arg) == key })
	}
	for _, arg := range old {
		if arg = strings.TrimSuffix(arg, "\r"); arg != "" && !hasKey(given, keyOf(arg)) {
			merged = append(merged, arg)
		}
	}
	for _, arg := range given {
		key := keyOf(arg)
		switch {
		case strings.ContainsAny(arg, " \t\r\n#"):
			return nil, errors.New("a line of plugstack.conf cannot hold a space or a # in an argument")
		case strings.EqualFold(arg, key+"=") && (slices.Contains(config.Keys, key) || hasKey(old, key)):
		default:
			merged = append(merged, arg)
		}
	}
	// The same arguments in another order are no change.
	same := strings.Fields(strings.Join(old, " "))
	if slices.Equal(slices.Sorted(slices.Values(same)), slices.Sorted(slices.Values(merged))) {
		return same, nil
	}
	return merged, nil
}

// check judges the new line, which is not in its file yet.
func (c change) check() []error {
	plugin := &c.ours[0]
	plugin.Cut = len(c.line) > slurmconf.MaxLine
	checker := &checker{site: c.site}
	checker.checkStack()
	if unsure := checker.checkPluginFile(*plugin); unsure != nil && c.old == "" {
		checker.fault("%w", unsure)
	} else if unsure != nil {
		warn("%v", unsure)
	}
	if checker.faults == nil {
		return nil
	}
	return append(checker.faults, errors.New(plugin.File+" is unchanged"))
}

func installedSnippet() string {
	self, _ := os.Executable()
	return filepath.Join(self, "../../share/gpu_cmode/gpu_cmode.conf")
}

// installedPlugin returns a new line for a file. It takes the plugin's full path from
// the snippet that was installed with this program.
func installedPlugin(file string) ([]slurmconf.Plugin, error) {
	snippet := installedSnippet()
	stack, err := slurmconf.ReadPlugstack(snippet)
	if err != nil || len(stack.Plugins) != 1 {
		const advice = "install the package, or run make install"
		return nil, fmt.Errorf("cannot read the plugin's path from %s: %s", snippet, advice)
	}
	return []slurmconf.Plugin{{File: file, Required: true, Path: stack.Plugins[0].Path}}, nil
}
