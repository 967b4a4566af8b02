// Command soak runs many short jobs with mixed modes, overlapping steps, a slow driver, cancels,
// signals and suspensions, and then one step with thousands of tasks.
package main

import (
	_ "embed" // for the probe
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strings"
	"sync"
	"time"

	"gpu_cmode/test/internal/cluster"
)

//go:embed probe.sh
var probe string

// Six jobs at a time keep both nodes' GPUs busy, and bound the processes.
const submitters = 6

// An srun that asks for its step while the job is suspended asks again only after SlurmctldTimeout,
// and never within a minute. A job may do so itself, after it has queued behind others that did.
const jobLimit = 4 * time.Minute

func main() {
	count := flag.Int("jobs", 500, "how many jobs to run")
	seed := flag.Uint64("seed", 1, "which jobs to run")
	tasks := flag.Int("tasks", 3000, "how many tasks the last step has")
	flag.Parse()
	time.AfterFunc(15*time.Minute+time.Duration(*count)*2*time.Second, func() { exit(errors.New("out of time")) })
	exit(errors.Join(soak(*count, *seed), largeStep(*tasks)))
}

func largeStep(tasks int) error {
	c, err := cluster.Start(cluster.Options{Conf: []string{fmt.Sprint("MaxTasksPerNode=", tasks), "MessageTimeout=100"}})
	if err != nil {
		return err
	}
	defer c.Close()
	srun := fmt.Sprint("srun -w n1 --overcommit -n ", tasks, " --gres gpu:1 --gpu_cmode=shared printenv SLURM_STEP_GPU_CMODE")
	result := c.Login.StartWithin(10*time.Minute, "alice", srun).Wait()
	got := strings.Count(result.Out, "shared")
	fmt.Printf("tasks of one step that got their mode: %d of %d\n", got, tasks)
	if got != tasks || result.Code != 0 || !cluster.Poll(c.Idle) || c.N1.Modes() != "EEEE" {
		return fmt.Errorf("the large step left modes %s and nodes %s: %s", c.N1.Modes(), c.NodeStates(), result)
	}
	return nil
}

func exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "soak:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

type run struct {
	*cluster.Cluster
	mu                            sync.Mutex
	cancelled, suspended, refused int
	failed                        []string
}

func soak(count int, seed uint64) error {
	c, err := cluster.Start(cluster.Options{Plugin: "allow=shared,exclusive,prohibited,mps", Conf: []string{"SlurmctldTimeout=60"}})
	if err != nil {
		return err
	}
	defer c.Close()
	c.Command("probe", probe)
	// Slow in different places, so that signals land in the middle of each.
	c.N1.Faults("nvmlInit_v2 -1 sleep 300")
	c.N2.Faults("nvmlInit_v2 -1 sleep 50", "nvmlDeviceSetComputeMode -1 sleep 100")
	fmt.Printf("Running %d jobs, seed %d, on Slurm %s with stand-in GPUs\n", count, seed, os.Getenv("TEST_SLURM"))

	r, random := &run{Cluster: c}, rand.New(rand.NewPCG(seed, 0))
	var running sync.WaitGroup
	slots := make(chan struct{}, submitters)
	for number := range count {
		j := randomJob(random, number)
		slots <- struct{}{}
		running.Add(1)
		go func() {
			defer running.Done()
			r.submit(j)
			<-slots
		}()
	}
	running.Wait()
	return r.report()
}

func (r *run) submit(j job) {
	process := r.Login.StartWithin(jobLimit, "alice", j.script)
	harmed := false
	if j.harm != "" {
		time.Sleep(j.harmAfter)
		harmed = r.Login.Root(`job=$(squeue -hn `+j.name+` -o %i) && [ "$job" ] && `+j.harm).Code == 0
	}
	result := process.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case result.Code == 0 && harmed && j.harm == suspension:
		r.suspended++
	case result.Code == 0:
	case j.harm != "" && j.harm != suspension:
		r.cancelled++
	case j.mayRefuse && strings.Contains(result.Err, "wait for that step"):
		r.refused++
	default:
		r.failed = append(r.failed, j.script+"\n"+result.String())
	}
}

func (r *run) report() error {
	if !cluster.Poll(r.Empty) {
		return errors.New("jobs did not end:\n" + r.Run("squeue").Out)
	}
	checks, err := os.ReadFile(r.Home("checks"))
	if err != nil {
		return err
	}
	var wrong, unrestored, leftovers []string
	for line := range strings.Lines(string(checks)) {
		if !strings.HasPrefix(line, "right") {
			wrong = append(wrong, strings.TrimSpace(line))
		}
	}
	changes := 0
	for _, node := range r.Nodes() {
		changes += node.Calls("nvmlDeviceSetComputeMode")
		for device, mode := range node.Modes() {
			if mode != 'E' {
				unrestored = append(unrestored, cluster.UUID(node.Name, device))
			}
		}
		leftovers = append(leftovers, node.Leftovers()...)
	}
	fmt.Printf("%d checks, %d changes of mode; %d jobs cut short by a signal, %d suspended, %d with a step rightly refused\n",
		strings.Count(string(checks), "\n"), changes, r.cancelled, r.suspended, r.refused)

	for _, kind := range []struct {
		name  string
		found []string
	}{
		{"wrong modes", wrong},
		{"GPUs not restored", unrestored},
		{"drained nodes", strings.Fields(r.Run("sinfo -hRN -o %N").Out)},
		{"leftover files or processes", leftovers},
		{"alarms in slurmd's log", regexp.MustCompile(`.*gpu_cmode: .*(cannot restore|cannot stop|has died|leaving|trying again|from memory).*`).FindAllString(r.N1.Log()+r.N2.Log(), -1)},
		{"jobs that failed otherwise", r.failed},
	} {
		fmt.Printf("%s: %d\n", kind.name, len(kind.found))
		if len(kind.found) > 0 {
			err = errors.Join(err, errors.New(strings.Join(kind.found[:min(len(kind.found), 5)], "\n")))
		}
	}
	return err
}
