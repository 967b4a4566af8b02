package main

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"

	"gpu_cmode/test/internal/cluster"
)

// This file is the other side of puppet.sh and test/standin/witness.c, and reads the controller's answers.

func must(err error) {
	if err != nil {
		faultf("the soak itself has failed: %v", err)
	}
}

// until waits for something that takes a moment.
func until(what string, pause time.Duration, done func() bool) {
	for deadline := time.Now().Add(cluster.Timeout()); !done(); time.Sleep(pause) {
		if time.Now().After(deadline) {
			faultf("expected %s; waited %s in vain", what, cluster.Timeout())
		}
	}
}

// How long to pause between two looks at a file, and between two questions to the controller.
const (
	forFile       = 10 * time.Millisecond
	forController = 60 * time.Millisecond
)

func (r *run) read(name string) string {
	text, _ := os.ReadFile(r.Home(name)) // most are not there yet
	return string(text)
}

// lines returns the words of each whole line of a file.
func (r *run) lines(name string) (lines [][]string) {
	for line := range strings.Lines(r.read(name)) {
		if strings.HasSuffix(line, "\n") {
			lines = append(lines, strings.Fields(line))
		}
	}
	return lines
}

// witnessed returns the rest of the witness's line about an event of a step or a job on a node.
func (r *run) witnessed(name, event string, n *node) (rest []string, found bool) {
	for _, words := range r.lines(name + ".witness") {
		if words[0] == event && words[1] == n.name {
			return words[2:], true
		}
	}
	return nil, false
}

// refusals returns the plugin's errors on a node, except those about a restore.
func (r *run) refusals(st *step, n *node) (refusals []string) {
	for line := range strings.Lines(r.read(st.name + ".err")) {
		if _, text, ok := strings.Cut(line, "error: gpu_cmode: "+n.name+": "); ok && !strings.HasPrefix(text, "cannot restore") {
			refusals = append(refusals, strings.TrimSpace(text))
		}
	}
	return refusals
}

// create makes a file that every user can write.
func (r *run) create(name string, kind uint32) *os.File {
	must(os.RemoveAll(r.Home(name)))
	must(syscall.Mknod(r.Home(name), kind, 0))
	must(os.Chmod(r.Home(name), 0o666))
	file, err := os.OpenFile(r.Home(name), os.O_RDWR, 0)
	must(err)
	r.files[name] = file
	return file
}

// prepare makes a step's files anew, with both of its gates shut.
func (r *run) prepare(st *step) {
	for _, kind := range []string{"witness", "reports", "err", "status", "job"} {
		must(os.RemoveAll(r.Home(st.name + "." + kind)))
	}
	for _, gate := range []string{"launch", "end"} {
		must(syscall.Flock(int(r.create(st.name+"."+gate, syscall.S_IFREG).Fd()), syscall.LOCK_EX))
	}
	r.create(st.name+".orders", syscall.S_IFIFO)
}

func (r *run) open(st *step, gate string) {
	must(syscall.Flock(int(r.files[st.name+"."+gate].Fd()), syscall.LOCK_UN))
}

// order has a job's script or shell run a command.
func (r *run) order(j *job, command string) {
	_, err := r.files[j.name+".orders"].WriteString(command + "\n")
	must(err)
}

// numbers reads "0-2,5".
func numbers(list string) (all []int) {
	for span := range strings.SplitSeq(list, ",") {
		first, last, isRange := strings.Cut(span, "-")
		low, err := strconv.Atoi(first)
		high := low
		if isRange {
			high, _ = strconv.Atoi(last)
		}
		for n := low; err == nil && n <= high; n++ {
			all = append(all, n)
		}
	}
	return all
}

var (
	nodesLine = regexp.MustCompile(`(?m)^ +Nodes=n\[?([-\d,]+)\]? .* GRES=(.*)$`)
	gpuEntry  = regexp.MustCompile(`gpu[^(,]*\(IDX:([-\d,]+)\)`)
)

// positionsOn reads the output of "scontrol -d show job".
func positionsOn(n *node, output string) (positions []int) {
	for _, line := range nodesLine.FindAllStringSubmatch(output, -1) {
		if strings.Contains(line[1], n.name[1:]) {
			for _, entry := range gpuEntry.FindAllStringSubmatch(line[2], -1) {
				positions = append(positions, numbers(entry[1])...)
			}
		}
	}
	return positions
}
