"""The released versions of gpuhop, taken from this repository's history."""

import copy
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
COMMITS = ["32078a7"]


def install(commit, folder):
    """Unpack a release into `folder`, and return the folder that holds its `gpuhop` command."""
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", commit, "src"], capture_output=True)
    assert archive.returncode == 0, f"the upgrade tests need commit {commit}. In a shallow clone: git fetch --unshallow"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return add_command(folder)


def add_command(folder):
    """Write a `gpuhop` command that runs `folder/src`, as do the Pythons that it starts. Return the folder."""
    command = folder / "gpuhop"
    command.write_text(
        f"#!{sys.executable}\nimport os, sys\nsys.path[0] = os.environ['PYTHONPATH'] = {str(folder / 'src')!r}\nfrom gpuhop.cli import main\nmain()\n"
    )
    command.chmod(0o755)
    return folder


def client(hop, release):
    """Return a harness that runs the release, with the same home, config and project as `hop`."""
    return switch(copy.copy(hop), release)


def switch(hop, folder):
    """Make the harness run the gpuhop of a folder that `add_command` has prepared."""
    hop.command = folder / "gpuhop"
    hop.python_path = folder / "src"
    return hop
