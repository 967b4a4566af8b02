package main

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"gpu_cmode/test/internal/cluster"
)

const crowdRounds = 7

// crowd is many steps that start at once on one GPU.
type crowd struct {
	wall, cpu timing // the second is for the workers of all the steps together
	mode      string
	steps     int
}

func (c *crowd) run(in *cluster.Cluster, job string) error {
	before := workersCPU(in.N1)
	began := time.Now()
	result := in.Run(fmt.Sprintf("for _ in $(seq %d); do srun -Q --overlap --jobid %s -n1 --gres gpu:1 --gpu_cmode=%s sleep 1 & done; wait", c.steps, job, c.mode))
	if result.Err != "" {
		return fmt.Errorf("%d steps with %s: %s", c.steps, c.mode, result)
	}
	c.wall.times = append(c.wall.times, time.Since(began).Seconds()*1000)
	c.cpu.times = append(c.cpu.times, workersCPU(in.N1)-before)
	return nil
}

// workersCPU adds up what test/standin/spy.c has noted, in milliseconds.
func workersCPU(node *cluster.Host) (total float64) {
	for word := range strings.FieldsSeq(node.Root("cat /driver/cpu").Out) {
		microseconds, _ := strconv.ParseFloat(word, 64)
		total += microseconds / 1000
	}
	return total
}

func (b *bench) crowds(rounds int) error {
	b.with.Plugstack(plugin + " allow=exclusive,mps")
	b.with.N1.WakeTime(0)
	b.with.N1.Root("install -m 666 /dev/null /driver/cpu; echo /kit/spy.so >/etc/ld.so.preload")
	exclusive, mps, few := &crowd{mode: "exclusive", steps: 100}, &crowd{mode: "mps", steps: 100}, &crowd{mode: "mps", steps: 10}
	all := []*crowd{exclusive, mps, few}
	for round := range rounds {
		for i := range all {
			if err := all[(i+round)%len(all)].run(b.with, b.job); err != nil {
				return err
			}
		}
	}
	fmt.Println()
	for _, c := range all {
		c.wall.name = fmt.Sprintf("%d steps at once, %s", c.steps, c.mode)
		c.cpu.name = "  their workers' CPU time"
		fmt.Printf("%s\n%s\n", &c.wall, &c.cpu)
	}
	target("100 steps, mps / exclusive", mps.wall.median()/exclusive.wall.median(), 1.2)
	target("100 steps, the workers' CPU time, mps / exclusive", mps.cpu.median()/exclusive.cpu.median(), 2)
	target("the CPU time of one step with mps, among 100 / among 10", mps.cpu.median()/100/(few.cpu.median()/10), 1.5)
	return nil
}
