package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"gpu_cmode/test/internal/cluster"
)

// timing is one command, and how long it took in each run, in milliseconds.
type timing struct {
	name      string
	cluster   *cluster.Cluster
	plugstack string
	command   string
	prepare   string // runs before each run, untimed
	runs      int    // in each round
	warmup    int    // untimed runs before them
	wake      int    // milliseconds that a GPU takes to wake
	nodeLines int    // added to the slurm.conf that the nodes read
	times     []float64
}

// round has hyperfine run the command a few times on the submit host.
func (t *timing) round() error {
	t.cluster.Plugstack(t.plugstack)
	t.cluster.N1.WakeTime(t.wake)
	if t.nodeLines > 0 {
		usual := t.cluster.Run("cat /etc/slurm/slurm.conf").Out + "\n"
		t.cluster.Etc("usual.conf", usual)
		t.cluster.Etc("slurm.conf", usual+nodeLines(t.nodeLines))
		defer t.cluster.Etc("slurm.conf", usual)
	}
	result := t.cluster.Run(fmt.Sprintf("hyperfine --shell=none --style=none --warmup=%d --runs=%d --export-json=times --prepare='%s' '%s' && cat times",
		t.warmup, t.runs, t.prepare, t.command))
	var report struct{ Results []struct{ Times []float64 } }
	if result.Code != 0 || json.Unmarshal([]byte(result.Out), &report) != nil || len(report.Results) != 1 {
		return fmt.Errorf("%s: %s\n%s", t.command, result, t.cluster.Logs())
	}
	for _, seconds := range report.Results[0].Times {
		t.times = append(t.times, seconds*1000)
	}
	return nil
}

func nodeLines(count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, "NodeName=other%d NodeAddr=127.0.0.1 CPUs=64 RealMemory=512000 Features=a100,ib Gres=gpu:4\n", i)
	}
	return text.String()
}

// interleave takes turns, so that a slow spell of the machine falls on all alike.
func interleave(rounds int, timings []*timing) error {
	for round := range rounds {
		for i := range timings {
			if err := timings[(i+round)%len(timings)].round(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *timing) quartile(n int) float64 {
	return slices.Sorted(slices.Values(t.times))[(len(t.times)-1)*n/4]
}

func (t *timing) median() float64 { return t.quartile(2) }

func (t *timing) String() string {
	return fmt.Sprintf("%-62s %7.1f %5d   %.1f to %.1f", t.name, t.median(), len(t.times), t.quartile(1), t.quartile(3))
}
