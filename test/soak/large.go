package main

import (
	"fmt"
	"strings"
	"time"

	"gpu_cmode/test/internal/cluster"
)

// runLargeStep is one more site, with one job that has the whole machine to itself.
func runLargeStep(tasks int) counts {
	c, err := cluster.Start(cluster.Options{Conf: []string{fmt.Sprint("MaxTasksPerNode=", tasks), "MessageTimeout=100"}})
	if err != nil {
		fmt.Println("FAULT: the soak itself has failed:", err)
		return counts{sites: 1, faults: 1}
	}
	defer c.Close()
	srun := fmt.Sprint("srun -w n1 --overcommit -n ", tasks, " --gres gpu:1 --gpu_cmode=shared printenv SLURM_STEP_GPU_CMODE")
	result := c.Login.StartWithin(10*time.Minute, "alice", srun).Wait()
	got := strings.Count(result.Out, "shared")
	fmt.Printf("tasks of one step that got their mode: %d of %d\n", got, tasks)
	if got != tasks || result.Code != 0 || !cluster.Poll(c.Idle) || c.N1.Modes() != "EEEE" {
		fmt.Printf("FAULT: %s left modes %s and nodes %s: %s\n", srun, c.N1.Modes(), c.NodeStates(), result)
		return counts{sites: 1, jobs: 1, faults: 1}
	}
	return counts{sites: 1, jobs: 1, met: 1}
}
