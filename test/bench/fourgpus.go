package main

import (
	"errors"
	"fmt"

	"gpu_cmode/test/internal/cluster"
)

// addFourGPUs starts a cluster whose nodes have four GPUs, and adds two cases: a step that has one of them, and a step
// that inherits its script's mode.
func (b *bench) addFourGPUs(options cluster.Options) (*cluster.Cluster, error) {
	c, err := cluster.Start(options)
	if err != nil {
		return nil, err
	}
	plain := c.Run("salloc -Q --no-shell -w n1 --gres gpu:1 && squeue -ho %i").Out
	script := c.Run("sbatch --parsable -w n2 --gres gpu:1" + request + " --wrap 'touch started; sleep 1d'").Out
	if !cluster.Poll(func() bool { return c.Run("test -e started").Code == 0 }) {
		defer c.Close()
		return nil, errors.New("the script did not start: " + c.Logs())
	}
	for _, node := range c.Nodes() {
		node.Faults(fmt.Sprint("nvmlInit_v2 -1 sleep ", driverStart))
	}
	site := "ConstrainDevices=yes"
	if options.NoDeviceCgroup {
		site = "Slurm's defaults"
	}
	add := func(name, bare, asking string) {
		without, with := b.add(name+", no plugin, "+site, "", bare), b.add(name+", "+site, plugin, asking)
		without.cluster, with.cluster, without.runs, with.runs = c, c, 8, 8
		b.reports = append(b.reports, func() { target(name+" / the floor, "+site, with.median()/(without.median()+driverStart), 1.20) })
	}
	srun := "srun --overlap -n1 --jobid "
	add("one GPU of four", srun+plain+" true", srun+plain+request+" true")
	inherits := "env SLURM_GPU_CMODE=shared " + srun + script + " true"
	add("an inherited step", inherits, inherits)
	return c, nil
}
