"""The cost of `check`, of `why`, and of the checks before a job.

Usage: checks.py [shards] [logs] [submit]
"""

import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import peak_megabytes, race, report, seconds

GPUHOP = str(Path(sys.executable).parent / "gpuhop")
BARE_LOOP = """
import os
for name in os.listdir("shards"):
    with open("shards/" + name, "rb") as file:
        file.read(1024)
"""
PROGRESS = b"step:%d/20000 train_loss:3.2171 train_time:67000ms step_avg:33.39ms\n"
CRASH = b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def shards():
    os.mkdir("shards")
    os.mkdir("nothing")
    for tokens, size in ((1000, "3 KB"), (100_000_000, "200 MB")):
        for number in range(10_000):
            with open(f"shards/train_{number:06}.bin", "wb") as file:
                file.write(struct.pack("<3i", 20240520, 1, tokens))
                file.truncate(1024 + 2 * tokens)  # Sparse.
        commands = {"ours": [GPUHOP, "check", "shards"], "start-up": [GPUHOP, "check", "nothing"]}
        times = race({**commands, "loop": [sys.executable, "-c", BARE_LOOP], "python": [sys.executable, "-c", ""]}, 11)
        ours, loop = times["ours"] - times["start-up"], times["loop"] - times["python"]
        detail = f"{ours * 1000:.0f} ms against {loop * 1000:.0f} ms"
        report(
            f"`check` of 10,000 shards of {size}, less start-up: time against a bare loop",
            ours / loop,
            detail,
            at_most=3,
        )


def logs():
    steps = b"".join(PROGRESS % number for number in range(15_000))
    kinds = {
        "of progress lines": steps,
        "that is one line": steps.replace(b"\n", b"\r"),
        "with an error in every tenth line": steps.replace(b"0/20000", b"0 ValueError: skipping a bad sample"),
    }
    for kind, block in kinds.items():
        with open("big.log", "wb") as file:
            file.writelines([block] * (10**9 // len(block)) + [CRASH])
        why = [GPUHOP, "why", "big.log"]
        assert b"[cuda-oom]" in subprocess.run(why, capture_output=True).stdout
        times = race({"ours": why, "grep": "grep -c Error big.log | cat"}, 3)  # Into /dev/null, grep stops early.
        detail = f"{times['ours']:.1f} s against {times['grep']:.2f} s"
        report(f"`why` of a 1 GB log {kind}: time against `grep -c`", times["ours"] / times["grep"], detail, at_most=30)
        report("The same: memory", peak_megabytes(why, os.environ["HOME"])[1], "", at_most=100, unit=" MB")
    os.unlink("big.log")


def submit():
    os.makedirs("project/data")
    os.chdir("project")
    for number in range(200):
        Path(f"module{number}.py").write_text(f"def f(x):\n    return x + {number}\n" * 150)
    for number in range(100):
        Path(f"data/train_{number:06}.bin").write_bytes(struct.pack("<256i", 20240520, 1, *[0] * 254))
    Path("train.py").write_text("import json\n" + Path("module0.py").read_text())
    run = [GPUHOP, "run", "-d", "-g", "0", "--snapshot", "--data", "data"]

    def timed(*options):
        taken = seconds([*run, *options, "python3", "train.py"])
        seconds([GPUHOP, "wait"])
        return taken

    times = race({"on": timed, "off": lambda: timed("--no-check")}, 31)
    detail = f"{times['on'] * 1000:.0f} ms against {times['off'] * 1000:.0f} ms"
    report(
        "A submit of 200 files with 100 shards: time against `--no-check`",
        times["on"] / times["off"],
        detail,
        at_most=1.1,
    )
    os.chdir("..")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(HOME=scratch, GPUHOP_HOME=f"{scratch}/home", GPUHOP_CONFIG=f"{scratch}/config.toml")
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        for name in sys.argv[1:] or ["shards", "logs", "submit"]:
            {"shards": shards, "logs": logs, "submit": submit}[name]()
