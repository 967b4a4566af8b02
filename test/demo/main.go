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

// cuda-app stands for a CUDA program. It says which GPU it got, and through which server.
const mpsExample = "srun -l -n4 -N1 --gres gpu:2 --ntasks-per-gpu=2 --gpu_cmode=mps cuda-app"

func main() {
	if err := demo(); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func demo() error {
	fmt.Printf("A private cluster with two nodes. Slurm %s, its device cgroups and gpu_cmode.so are real.\n", os.Getenv("TEST_SLURM"))
	fmt.Println("The GPUs, four a node, are stand-ins, as are their driver, nvidia-smi, CUDA and MPS.")
	c, err := cluster.Start(cluster.Options{Plugin: "default=exclusive allow=shared,exclusive,prohibited,mps"})
	if err != nil {
		return err
	}
	defer c.Close()
	var commands []string
	for _, example := range examples {
		commands = append(commands, example+" "+cluster.Q)
	}
	for _, command := range append(commands, mpsExample) {
		fmt.Println("\n$", command)
		result := c.Run(command)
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
