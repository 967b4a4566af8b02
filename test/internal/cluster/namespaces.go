package cluster

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// advanceNamespaceIDs gives every later namespace a higher id than those of the hosts.
//
// Slurm mounts a job's mount namespace on a file, which the kernel allows only if its id is higher
// than the node's. Linux 6.18 hands each CPU a batch of ids, so one CPU's may still be lower. Any
// kind of namespace uses a batch up, and UTS is the cheapest.
func advanceNamespaceIDs() error {
	const batch, maxCPUs = 4096, 1024
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // and never unlocked, so nothing else runs on the changed thread
		var err error
		for cpu := range maxCPUs {
			var one unix.CPUSet
			one.Set(cpu)
			exists := unix.SchedSetaffinity(0, &one) == nil
			for i := 0; exists && i < batch && err == nil; i++ {
				err = unix.Unshare(unix.CLONE_NEWUTS)
			}
		}
		done <- err
	}()
	if err := <-done; err != nil {
		return fmt.Errorf("cannot make a namespace: %w", err)
	}
	return nil
}
