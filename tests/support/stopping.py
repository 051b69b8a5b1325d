"""Stop jobs whose programs note their signals and saves in a file named `events`."""

import shutil
from pathlib import Path

from harness import until

PROGRAMS = Path(__file__).parent / "programs"


def add_programs(hop):
    shutil.copytree(PROGRAMS, hop.cwd, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


def await_programs(folder, count):
    path = folder / "events"
    until(lambda: path.exists() and path.read_text().count(" up\n") >= count, 120)


def events(folder):
    """Return what has happened to each program since it came up, in order."""
    found = {}
    for line in (folder / "events").read_text().splitlines():
        name, _, event = line.partition(" ")
        if event != "up":
            found.setdefault(name, []).append(event)
    return found


def cancel_when_up(hop, *arguments, programs=1):
    """Start a job, cancel it once that many programs are up, and return their events."""
    job = hop.start(*arguments)
    await_programs(hop.cwd, programs)
    assert hop.json("cancel", job)["state"] == "cancelled"
    return events(hop.cwd)
