// Command spank builds, with -buildmode=c-shared, to gpu_cmode.so. That one file is both
// the SPANK plugin, which is all C, and the worker program that its hooks start, which is
// all Go. docs/design.md says why Go must never start inside a Slurm process.
package main

import "C"

import (
	"fmt"
	"os"
	"unsafe"

	"gpu_cmode/internal/hook"
	"gpu_cmode/nvml"
)

// replyFD is REPLY_FD in plugin.h. Standard output would also carry whatever NVML prints.
const replyFD = 3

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
	hook.Serve(words, os.NewFile(replyFD, "reply"), "", &nvml.Driver{})
}

func main() {}
