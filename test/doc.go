// Package test proves the plugin's behaviour on real Slurm daemons, with the shipped
// gpu_cmode.so. Run it with make test; docs/testing.md explains the set-up.
package test
