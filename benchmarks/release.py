"""This version beside the newest release, in one run: dispatch, warm starts, `map` and a repeated submit.

Give a commit as the argument to compare with that instead.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from measuring import race, report, seconds
from warm import GPUHOP, SLOTS, STEP

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import releases

TRUE = shutil.which("true")
MAP = "import gpuhop; list(gpuhop.map(abs, range(500), gpus=0))"
WORK = {
    "1,000 trivial tasks on 4 slots": f"{{gpuhop}} sweep --slots 4 -p n=0..999 -- {TRUE} {{{{n}}}}",
    "200 warm tasks that import torch and take an Adam step": (
        f"{{gpuhop}} sweep --warm --slots {SLOTS} -p n=0..199 -- {sys.executable} step.py {{{{n}}}} /dev/null"
    ),
    "`map` of 500 trivial calls": f"{sys.executable} -c '{MAP}'",
    "A snapshot of 1,000 files and 50 MB, run again": f"cd project && {{gpuhop}} run -g 0 --snapshot -- {TRUE}",
}


def main(scratch):
    commit = sys.argv[1] if len(sys.argv) > 1 else releases.COMMITS[-1]
    (scratch / "release").mkdir()
    release = releases.install(commit, scratch / "release")
    Path("step.py").write_text(STEP)
    Path("project").mkdir()
    for number in range(1000):
        Path(f"project/{number}.bin").write_bytes(os.urandom(50_000))
    versions = {
        "ours": (GPUHOP, "", scratch / "ours"),
        "theirs": (release / "gpuhop", release / "src", scratch / "old"),
    }
    for work, template in WORK.items():
        commands = {
            name: f"export PYTHONPATH={source} GPUHOP_HOME={home}; {template.format(gpuhop=gpuhop)}"
            for name, (gpuhop, source, home) in versions.items()
        }
        for command in commands.values():
            seconds(command)
        times = race(commands, rounds=11 if "torch" in work else 21)
        detail = f"{times['ours']:.2f} s against {times['theirs']:.2f} s"
        report(f"{work}: rate against {commit}", times["theirs"] / times["ours"], detail, at_least=1.0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(GPUHOP_CONFIG=f"{folder}/none.toml", OMP_NUM_THREADS="1")
        main(Path(folder))
