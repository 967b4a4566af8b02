// Command spank builds, with -buildmode=c-shared, to gpu_cmode.so. That one file is both
// the SPANK plugin, which is all C, and the worker program that its hooks start, which is
// all Go. docs/design.md says why Go must never start inside a Slurm process.
package main

import "C"

import (
	"fmt"
	"os"
	"unsafe"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/nvml"
	"gpu_cmode/spank/internal/worker"
)

// hooks is WORKER_FD in plugin.h. Standard output would also carry whatever NVML prints.
var hooks = os.NewFile(3, "hooks")

var version = "unknown" // set by the Makefile

//export runWorker
func runWorker(argc C.int, argv **C.char) {
	var words []string
	for _, word := range unsafe.Slice(argv, argc)[1:] {
		words = append(words, C.GoString(word))
	}
	if len(words) == 0 || words[0] == "--version" {
		fmt.Println("gpu_cmode", version)
		return
	}
	driver := func(site config.Settings) nvidia.Driver { return &nvml.Driver{Directories: site.NvidiaPath} }
	worker.Serve(words, hooks, "", driver)
}

func main() {}
