module gpu_cmode

go 1.24.0

require (
	github.com/NVIDIA/go-nvml v0.13.4-1
	golang.org/x/sys v0.41.0
)
