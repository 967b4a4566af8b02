// Package test proves the plugin's behaviour on real Slurm daemons, with the shipped gpu_cmode.so.
// Run it with make test; docs/testing.md explains the set-up. A file's name begins with its subject:
//
//	promise1 to promise6  the six promises of docs/promises.md
//	request               how a request reaches a node, and the advice that a refusal gives
//	command               gpu-cmode, and the health check
//	site                  the plugin's arguments, Slurm's settings, logs, upgrades and the acceptance test
//	mps                   the MPS daemons
//	cost                  how often the driver starts
//	testcluster           the test cluster itself, and not the plugin
//
// In any file, a test whose name begins with TestPromise shows that a promise holds.
package test
