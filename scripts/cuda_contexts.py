"""Print how many of two processes get a CUDA context on the job's first GPU at once.

Prints "none" where there is no CUDA driver. Part of the acceptance test.
"""

import ctypes
import os
import sys


def get_context() -> bool:
    cuda = ctypes.CDLL("libcuda.so.1")
    device, context = ctypes.c_int(), ctypes.c_void_p()
    if cuda.cuInit(0) != 0 or cuda.cuDeviceGet(ctypes.byref(device), 0) != 0:
        return False
    return bool(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0)


def start_holder(finish_read: int, finish_write: int) -> bool:
    """Start a process that keeps its context, if it gets one, until the pipe closes."""
    answer_read, answer_write = os.pipe()
    if os.fork() == 0:
        os.close(finish_write)
        os.write(answer_write, b"y" if get_context() else b"n")
        os.read(finish_read, 1)
        os._exit(0)
    os.close(answer_write)
    answer = os.read(answer_read, 1)
    if not answer:
        sys.exit("the process that asked for a CUDA context died")
    return answer == b"y"


def main() -> None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        print("none")
        return
    finish_read, finish_write = os.pipe()
    contexts = [start_holder(finish_read, finish_write) for _ in range(2)]
    os.close(finish_write)
    for _ in contexts:
        os.wait()
    print(sum(contexts))


if __name__ == "__main__":
    main()
