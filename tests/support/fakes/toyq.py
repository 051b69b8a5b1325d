#!/usr/bin/env python3
"""toyq is a made-up batch scheduler that runs its jobs on this machine. It keeps its state in ~/toyq.

toyq submit [AFTER] < SCRIPT    Prints the job's id. Exits 2 if it refuses the script
toyq list                       Prints ID STATE NAME. The states are W, R, OK, BAD, KILLED and NOMEM
toyq kill ID...
toyq on NODE COMMAND...

The lane `held` never starts a job, `flaky` takes a job and fails to say so, and `tight` blames memory for exit code 0.
"""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

JOBS = Path.home() / "toyq"
LANES = ("normal", "held", "flaky", "tight")
# As with a real scheduler, a job does not get the submitter's variables, apart from those of the test machine.
PASSED_ON = re.compile(r"PATH|HOME|LANG|FAKE_\w+|GPUHOP_(HOME|LOCK_DIR)")


def state_of(job):
    return (job / "state").read_text()


def set_state(job, state):
    (job / f"state.{os.getpid()}").write_text(state)
    (job / f"state.{os.getpid()}").replace(job / "state")


def submit(after=None):
    script = sys.stdin.read()
    asked = dict(re.findall(r"^#TOYQ (\w+)=(.*)", script, re.M))
    if asked["lane"] not in LANES or int(asked["nodes"]) > 2:
        print(f"no lane {asked['lane']} has {asked['nodes']} nodes", file=sys.stderr)
        sys.exit(2)
    job = JOBS / f"{time.time_ns()}"
    job.mkdir(parents=True)
    (job / "script").write_text(script)
    set_state(job, "W")
    (job / "name").write_text(asked["name"])
    if asked["lane"] != "held":
        null = subprocess.DEVNULL
        argv = [sys.executable, __file__, "supervise", job.name, after or ""]
        subprocess.Popen(argv, stdin=null, stdout=null, stderr=null, start_new_session=True)
    if asked["lane"] == "flaky":
        sys.exit("the server went away")
    print(job.name)


def supervise(job_id, after):
    job = JOBS / job_id
    asked = dict(re.findall(r"^#TOYQ (\w+)=(.*)", (job / "script").read_text(), re.M))
    while after and state_of(JOBS / after) in ("W", "R"):
        time.sleep(0.05)
    if state_of(job) != "W" or (after and state_of(JOBS / after) != "OK"):
        set_state(job, "KILLED")
        return
    env = {name: value for name, value in os.environ.items() if PASSED_ON.fullmatch(name)}
    env.update(TOYQ_JOB=job_id, TOYQ_NODES=" ".join(f"toy{number}" for number in range(int(asked["nodes"]))))
    set_state(job, "R")
    with open(asked["log"], "ab") as log:
        process = subprocess.Popen(["sh", job / "script"], env=env, cwd=asked["folder"], stdout=log, stderr=log)
    was_killed = False
    while process.poll() is None:
        if (job / "kill").exists() and not was_killed:
            was_killed = True
            process.send_signal(signal.SIGTERM)
        time.sleep(0.05)
    if was_killed:
        set_state(job, "KILLED")
    elif process.returncode:
        set_state(job, "BAD")
    else:
        set_state(job, "NOMEM" if asked["lane"] == "tight" else "OK")


def list_jobs():
    for name in sorted(JOBS.glob("*/name")):
        if name.read_text():
            print(name.parent.name, state_of(name.parent), name.read_text())


def kill(*ids):
    for job in (JOBS / job_id for job_id in ids):
        (job / "kill").touch()
        if state_of(job) == "W":
            set_state(job, "KILLED")


def on(node, *argv):
    os.execvpe(argv[0], argv, dict(os.environ, TOYQ_NODE=node))


if __name__ == "__main__":
    {"submit": submit, "supervise": supervise, "list": list_jobs, "kill": kill, "on": on}[sys.argv[1]](*sys.argv[2:])
