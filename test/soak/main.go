// Command soak draws sites, starts a test cluster for each, and runs and judges drawn jobs there.
// docs/testing.md says what is drawn.
package main

import (
	_ "embed" // for the puppet
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"time"

	"gpu_cmode/test/internal/cluster"
)

//go:embed puppet.sh
var puppet string

var (
	sites    = flag.Int("sites", 8, "how many sites to draw")
	seed     = flag.Uint64("seed", 1, "which sites and jobs to draw")
	only     = flag.Int("site", 0, "run only the site with this number")
	tasks    = flag.Int("tasks", 0, "end with one more site, for one step with so many tasks")
	released = flag.Bool("released", false, "test the last released version, and not this checkout")
)

// A site mostly waits for Slurm, so several can share two CPUs.
const sitesAtOnce = 4

type counts struct{ sites, jobs, met, refused, faults int }

func (c *counts) add(more counts) {
	*c = counts{c.sites + more.sites, c.jobs + more.jobs, c.met + more.met, c.refused + more.refused, c.faults + more.faults}
}

func (c *counts) String() string {
	return fmt.Sprintf("%d sites, %d jobs, %d met, %d refused as listed, %d faults", c.sites, c.jobs, c.met, c.refused, c.faults)
}

func main() {
	flag.Parse()
	first, last := 1, *sites
	if *only != 0 {
		first, last = *only, *only
	}
	if flag.NArg() > 0 || first < 1 || last < first {
		fmt.Fprintln(os.Stderr, "soak: give only flags, and at least one site")
		os.Exit(2)
	}
	fmt.Printf("Seed %d, on Slurm %s with stand-in GPUs\n", *seed, os.Getenv("TEST_SLURM"))
	results, slots := make(chan counts), make(chan struct{}, sitesAtOnce)
	go func() {
		for number := first; number <= last; number++ {
			slots <- struct{}{}
			go func() {
				results <- runSite(number)
				<-slots
			}()
		}
	}()
	var all counts
	for range last - first + 1 {
		all.add(<-results)
	}
	if *tasks > 0 {
		all.add(runLargeStep(*tasks))
	}
	fmt.Println(&all)
	if all.faults > 0 {
		os.Exit(1)
	}
}

// runSite stops at the site's first fault, after which the judge no longer knows what is right.
func runSite(number int) (c counts) {
	d := dice{rand.New(rand.NewPCG(*seed, uint64(number)))}
	r := &run{
		site: drawSite(d), nodes: map[*node]*nodeState{}, files: map[string]*os.File{},
		jobs: map[*job]*jobState{}, arrays: map[string]string{}, steps: map[*step]map[*node][]outcome{}, refused: map[*job]bool{},
	}
	began := time.Now()
	defer func() {
		c = r.count()
		switch found := recover().(type) {
		case nil:
			fmt.Printf("site %d: %d jobs in %s\n", number, c.jobs, time.Since(began).Round(time.Second))
		case fault:
			c.faults++
			fmt.Print(r.describe(number, found))
		default:
			panic(found)
		}
		r.close()
	}()
	r.begin()
	for _, a := range r.site.drawPlan(d) {
		r.do(a)
	}
	until("the nodes to be idle", forController, r.Idle)
	for _, n := range r.site.nodes {
		if r.nodes[n].mayNeedReset() {
			r.do(action{verb: resetNode, node: n})
		}
		r.nodes[n].compareEnd()
	}
	for _, n := range r.site.nodes {
		r.compareCheck(r.nodes[n])
	}
	return c
}

func (r *run) begin() {
	var err error
	r.Cluster, err = cluster.Start(r.site.options(*released))
	must(err)
	for i, host := range r.Nodes() {
		n := r.site.nodes[i]
		r.nodes[n] = newNodeState(r.site, n, host)
		host.SetModes(strings.Repeat(strings.ToUpper(string(r.site.firstMode[:1])), len(n.cards)))
		host.Faults(n.slow)
		if r.site.listsDenied {
			host.ListDeniedGPUs()
		}
		for _, c := range n.cards {
			if c.fast {
				host.MakeFaster(c.device)
			}
			if c.gone {
				host.RemoveCard(c.device)
			}
		}
	}
	if r.site.notInForce {
		r.WriteConstrainDevices()
	}
}

func (r *run) close() {
	if r.Cluster != nil {
		r.Close()
	}
	for _, file := range r.files {
		_ = file.Close()
	}
}

// count leaves out of met and refused the jobs that a fault has cut short.
func (r *run) count() counts {
	c := counts{sites: 1, jobs: len(r.jobs)}
	for j, state := range r.jobs {
		switch {
		case !state.isOver:
		case r.refused[j]:
			c.refused++
		default:
			c.met++
		}
	}
	return c
}

func (r *run) describe(number int, found fault) string {
	again := fmt.Sprintf("%s -seed %d -site %d", os.Getenv("SOAK_COMMAND"), *seed, number)
	if *released {
		again += " -released"
	}
	text := fmt.Sprintf("\n=== site %d\n%s\nWhat was done:\n%s\n\n", number, r.site, strings.Join(r.history, "\n"))
	if *only != 0 && r.Cluster != nil {
		text += r.Logs() + "\n"
	}
	return text + fmt.Sprintf("FAULT on site %d: %s\nTo run only this site: %s\n\n", number, found, again)
}
