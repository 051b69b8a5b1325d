"""A task that computes on a pretend GPU: a file, which all the processes on it map, and no real device.

Its arguments are NAME=VALUE, with the names of DEFAULTS. The GPU does `min(n, scales_to) / (1 + loss * excess)` units of
work a second when n tasks compute on it. A task that asks for more memory than is left fails as PyTorch does.
The pretend NVML in `fakes/nvml.c` reads the same file. It imports little, so that it starts in a few milliseconds.
"""

import fcntl
import mmap
import os
import sys
import time

DEFAULTS = {
    "seconds": 0.5,  # Of work, when it is alone.
    "steps": 0,  # How many it reports.
    "scales_to": 1000,
    "loss": 0,
    "megabytes": 1000,
    "peak_at": 0,  # The share of its work before which it holds only a fifth of that.
    "cpu": 0,  # If 1, its work is done by a CPU.
    "busy": 90,  # The utilisation that it adds.
}
CARD_MEGABYTES = 80_000
ROWS, FIELDS = 64, 3  # A process id, its megabytes and its utilisation.
TICK_SECONDS = 0.025


class PretendGpu:
    def __init__(self):
        path = f"{os.environ['PRETEND_GPUS']}/{os.environ['CUDA_VISIBLE_DEVICES'].removeprefix('GPU-')[0]}"
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT)
        os.ftruncate(self.fd, ROWS * FIELDS * 4)
        self.cells = memoryview(mmap.mmap(self.fd, 0)).cast("i")
        self.row = None

    def hold(self, megabytes, busy):
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        try:
            for row in range(0, ROWS * FIELDS, FIELDS):
                if self.cells[row] and not os.path.exists(f"/proc/{self.cells[row]}"):
                    self.write(row, 0, 0, 0)
            if self.row is None:
                self.row = FIELDS * self.cells[::FIELDS].tolist().index(0)
            if sum(self.cells[1::FIELDS]) - self.cells[self.row + 1] + megabytes > CARD_MEGABYTES:
                raise RuntimeError(f"CUDA out of memory. Tried to allocate {megabytes:.2f} MiB")
            self.write(self.row, os.getpid() if megabytes else 0, megabytes, busy)
        finally:
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def write(self, row, *values):
        for field, value in enumerate(values):
            self.cells[row + field] = int(value)

    def computing(self):
        return ROWS - self.cells[2::FIELDS].tolist().count(0)


def compute(gpu, **given):
    options = {**DEFAULTS, **given}
    work, done, reported, held, most = options["seconds"], 0.0, 0, 0, 0
    while done < work:
        wanted = options["megabytes"] / (1 if done >= options["peak_at"] * work else 5)
        if wanted != held:
            gpu.hold(wanted, options["busy"])
            held = wanted
        n = gpu.computing()
        most = max(most, n)
        speed = min(n, options["scales_to"]) / (1 + options["loss"] * max(n - options["scales_to"], 0)) / n
        if options["cpu"]:
            began = time.process_time()
            while time.process_time() - began < TICK_SECONDS / 5:
                pass
            done += time.process_time() - began
        else:
            began = time.monotonic()
            time.sleep(min(TICK_SECONDS, (work - done) / speed))
            done += (time.monotonic() - began) * speed
        while reported < int(options["steps"] * min(done / work, 1)):
            reported += 1
            print(f"step={reported} loss={1 / reported:.4f}", flush=True)
    gpu.hold(held, 0)  # As PyTorch keeps its cache.
    return most


if __name__ == "__main__":
    gpu = PretendGpu()
    try:
        most = compute(gpu, **{name: float(value) for name, _, value in (each.partition("=") for each in sys.argv[1:])})
    finally:
        gpu.hold(0, 0)
    print(f"one of {most}")
