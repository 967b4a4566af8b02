"""Part of the acceptance test: shows what CUDA programs get on the job's first GPU.

Without an argument, prints how many of two processes get a context at once.
With "clients", prints how many of the two are clients of how many MPS servers.
With "many", starts 100 processes in turn, and prints how many were MPS clients before one was not.
With "gpu", prints the GPU of one process, and its MPS server or 0.
With "busy", keeps the GPU at work for five seconds, and prints the job's number.
Prints "none" where there is no CUDA driver.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time


def get_context(busy_seconds: float = 0) -> str:
    """Return the UUID of the GPU, or "" if there is no context."""
    cuda = ctypes.CDLL("libcuda.so.1")
    device, context, uuid = ctypes.c_int(), ctypes.c_void_p(), ctypes.create_string_buffer(16)
    failed = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        or cuda.cuDeviceGetUuid(uuid, device)
    )
    if busy_seconds and not failed:
        memory, words, end = ctypes.c_uint64(), 1 << 26, time.monotonic() + busy_seconds
        failed = cuda.cuCtxSetCurrent(context) or cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(4 * words))
        while not failed and time.monotonic() < end:
            failed = cuda.cuMemsetD32_v2(memory, 1, ctypes.c_size_t(words)) or cuda.cuCtxSynchronize()
    return "" if failed else uuid.raw.hex()


def start_holder(finish_read: int, finish_write: int) -> int:
    """Start a process that keeps its context until the pipe closes. Return its id, or 0 if it got none."""
    answer_read, answer_write = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(finish_write)
        os.write(answer_write, b"y" if get_context() else b"n")
        os.read(finish_read, 1)
        os._exit(0)
    os.close(answer_write)
    answer = os.read(answer_read, 1)
    if not answer:
        sys.exit("the process that asked for a CUDA context died")
    return pid if answer == b"y" else 0


def ask_daemon(line: str) -> "list[int]":
    answer = subprocess.check_output("nvidia-cuda-mps-control", input=line + "\n", universal_newlines=True, timeout=60)
    return [int(word) for word in answer.split() if word.isdigit()]


def server_of(pid: int) -> int:
    servers = ask_daemon("get_server_list")
    return next((server for server in servers if pid in ask_daemon(f"get_client_list {server}")), 0)


def is_served() -> bool:
    """Start a short process, and return whether it was an MPS client."""
    pid = os.fork()
    if pid == 0:
        signal.alarm(60)  # a daemon that has stopped never answers
        os._exit(0 if get_context() and server_of(os.getpid()) else 1)
    return os.waitpid(pid, 0)[1] == 0


def main() -> None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        print("none")
        return
    if sys.argv[1:] == ["gpu"]:
        print(f"gpu {get_context() or 'none'} server {server_of(os.getpid())}")
        return
    if sys.argv[1:] == ["many"]:
        print(next((count for count in range(100) if not is_served()), 100), "clients")
        return
    if sys.argv[1:] == ["busy"]:
        print(os.environ["SLURM_JOB_ID"] if get_context(5) else "none")
        return
    finish_read, finish_write = os.pipe()
    holders = [start_holder(finish_read, finish_write) for _ in range(2)]
    if sys.argv[1:] == ["clients"]:
        servers = [server for server in map(server_of, holders) if server]
        print(len(servers), "clients of", len(set(servers)), "server")
    else:
        print(sum(map(bool, holders)))
    os.close(finish_write)
    for _ in holders:
        os.wait()


if __name__ == "__main__":
    main()
