"""A project with a Hydra program, and what its multiruns leave."""

import json
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"


def add_to(hop):
    hop.write("app.py", (PROGRAMS / "hydra_app.py").read_text())
    hop.write("conf/config.yaml", "defaults: [model: small, _self_]\nx: 0\nseconds: 0\n")
    hop.write("conf/model/small.yaml", "depth: 2\n")
    hop.write("conf/model/large.yaml", "depth: 50\n")
    hop.write("data.txt", "rows")


def start(hop, *overrides, env=None):
    argv = [sys.executable, "app.py", "-m", "hydra/launcher=gpuhop", *overrides]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(argv, cwd=hop.cwd, env=hop.env | (env or {}), **pipes)


def run(hop, *overrides, code=0, env=None):
    program = start(hop, *overrides, env=env)
    _, said = program.communicate()
    assert program.returncode == code, said
    return said


def seen(hop):
    """Return what each job has written to its folder, by that folder's name."""
    return {path.parent.name: json.loads(path.read_text()) for path in hop.cwd.glob("multirun/*/*/*/seen.json")}
