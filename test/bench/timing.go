package main

import (
	"encoding/json"
	"fmt"
	"slices"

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
	times     []float64
}

// round has hyperfine run the command a few times on the submit host.
func (t *timing) round() error {
	t.cluster.Plugstack(t.plugstack)
	t.cluster.N1.WakeTime(t.wake)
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
