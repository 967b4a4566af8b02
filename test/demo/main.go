// Command demo runs the README's examples on a private cluster.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"gpu_cmode/test/internal/cluster"
)

var examples = []string{
	"srun --gres gpu:1 --gpu_cmode=shared",
	"srun --gres gpu:1 --gpu_cmode=exclusive",
	"srun --gres gpu:1 --gpu_cmode=prohibited",
	"srun --gres gpu:4 --gpu_cmode=shared",
	"srun -l -N 2 --ntasks-per-node=1 --gres gpu:1 --gpu_cmode=shared",
	"srun --gres gpu:1",
}

func main() {
	if err := demo(); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func demo() error {
	fmt.Printf("A private cluster with two nodes. Slurm %s, its device cgroups and gpu_cmode.so are real.\n", os.Getenv("TEST_SLURM"))
	fmt.Println("The GPUs, four a node, are stand-ins, as are their driver and nvidia-smi.")
	c, err := cluster.Start(cluster.Options{})
	if err != nil {
		return err
	}
	defer c.Close()
	for _, example := range examples {
		fmt.Println("\n$", example, cluster.Q)
		result := c.Run(example + " $Q")
		if result.Code != 0 {
			return errors.New(result.String())
		}
		fmt.Println(result.Out)
		for _, node := range c.Nodes() {
			fmt.Printf("  afterwards on %s: %s\n", node.Name, strings.ReplaceAll(node.Root("$Q").Out, "\n", " "))
		}
	}
	return nil
}
