"""gpuhop beside xargs, GNU parallel and HyperQueue, with logs and journal on and start-up counted.

Usage: local.py [rate] [slots] [scale] [startup]
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import isolated, peak_megabytes, race, report, seconds

GPUHOP = str(Path(sys.executable).parent / "gpuhop")
SWEEP = f"{GPUHOP} sweep --on local"
TRUE = shutil.which("true")


def write_lines(name, count, template):
    Path(name).write_text("".join(template.format(number) + "\n" for number in range(count)))


def rate():
    write_lines("true.txt", 5000, TRUE + " {}")
    write_lines("quoted.txt", 5000, TRUE + " '{}'")  # The quotes make gpuhop start bash.
    write_lines("numbers.txt", 5000, "{}")
    contenders = {
        "lines that need bash": f"{SWEEP} --slots 4 -f quoted.txt",
        "lines": f"{SWEEP} --slots 4 -f true.txt",
        "grid": f"{SWEEP} --slots 4 -p n=0..4999 -- {TRUE} {{n}}",
        "xargs with `bash -c`": "xargs -P4 -n1 -d'\\n' bash -c < quoted.txt",
        "xargs with no shell": f"xargs -P4 -n1 {TRUE} < numbers.txt",
    }
    if shutil.which("parallel"):
        contenders["GNU parallel"] = "parallel --will-cite -j4 < quoted.txt"
    if importlib.util.find_spec("hyperqueue"):
        peer = Path(__file__).with_name("hyperqueue_peer.py")
        contenders["HyperQueue"] = isolated([sys.executable, peer, "quoted.txt"])
    times = race(contenders, rounds=3)
    # In each pair, either both start a shell for a task, or neither does.
    for ours, peer, target in (
        ("lines that need bash", "xargs with `bash -c`", 0.9),
        ("lines that need bash", "GNU parallel", 3),
        ("lines that need bash", "HyperQueue", None),
        ("lines", "xargs with no shell", 0.8),
        ("grid", "xargs with no shell", 1.0),
    ):
        if peer not in times:
            print(f"{peer} is not installed, so it is left out", file=sys.stderr)
            continue
        detail = f"{5000 / times[ours]:,.0f} against {5000 / times[peer]:,.0f} tasks/s"
        report(f"5,000 tasks as {ours}, 4 slots: rate against {peer}", times[peer] / times[ours], detail, target)


def slots():
    write_lines("sleep.txt", 200, "sleep 0.1")
    write_lines("seconds.txt", 200, "0.1")
    times = race({"ours": f"{SWEEP} --slots 8 -f sleep.txt", "xargs": "xargs -P8 -n1 sleep < seconds.txt"}, 5)
    detail = f"{2.5 / times['ours']:.0%} against {2.5 / times['xargs']:.0%}"
    report("200 tasks of 0.1 s, 8 slots: slot use against xargs", times["xargs"] / times["ours"], detail, 0.9)


def scale():
    measured = []
    for count in (10_000, 100_000):
        write_lines("many.txt", count, TRUE + " {}")
        measured.append(peak_megabytes([*SWEEP.split(), "--slots", "4", "-f", "many.txt"], os.environ["HOME"]))
    (short, _), (long, peak) = measured
    report("100,000 tasks: the largest process", peak, "client and runner", at_most=60, unit=" MB")
    report("100,000 tasks: time against 10,000", long / short, f"{long:.1f} s against {short:.1f} s")


def startup():
    os.environ["HOME"] += "/fresh"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(seconds, [[GPUHOP, "run", "--on", "local", "-g", "0", "--", TRUE]] * 1000))
    commands = {"--help": [GPUHOP, "--help"], "ls": [GPUHOP, "ls"], "ls --json": [GPUHOP, "ls", "--json"]}
    times = race({**commands, "python": [sys.executable, "-c", "pass"]}, rounds=21)
    for name in commands:
        detail = f"{times[name] * 1000:.0f} ms against {times['python'] * 1000:.0f} ms"
        report(
            f"`{name}` with 1,000 jobs: time against `python -c pass`",
            times[name] / times["python"],
            detail,
            at_most=15 if name == "--help" else 12,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        kept = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
        os.environ.clear()
        os.environ.update(kept, HOME=scratch)
        subprocess.run([GPUHOP, "run", "--on", "local", "-g", "0", "--", TRUE], check=True, capture_output=True)
        for name in sys.argv[1:] or ["rate", "slots", "scale", "startup"]:
            {"rate": rate, "slots": slots, "scale": scale, "startup": startup}[name]()
