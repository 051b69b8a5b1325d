"""Where a script has no Slurm job of its own, it gets Slurm's variables and some of its commands from here."""

import os
import re
import shlex
import socket
import sys
import zlib
from typing import TYPE_CHECKING, Dict, Mapping, NamedTuple, Sequence

from ..jobdir import paths
from ..system import files
from ..system.commands import which
from . import request, values
from .directives import AnyDirectives

if TYPE_CHECKING:
    from typing import NoReturn

STATE_VARIABLE = "GPUHOP_SLURM_STATE"
# The files by which the commands tell the runner of something, in the folder that the variable names.
REQUEUE, REFUSED = "requeue", "refused"
JOB = "job.json"

# What describes an enclosing Slurm job, and not the script's share of it.
OF_ENCLOSING_JOB = re.compile(
    r"SRUN_|SLURM_(NTASKS|NPROCS|CPUS?_|GPUS?(_|$)|MEM_|STEP|ARRAY_|RESTART_COUNT|TRES_|JOB_(GPUS|START|END)|TASK_PID)"
)

_FIRST_ID = 10**9  # Far above Slurm's own ids, so that a command which is given one of ours reaches no real job.
_SBATCH = f"""#!/bin/sh
: >"${STATE_VARIABLE}/{REFUSED}"
echo "gpuhop: without a Slurm job of its own, the script has no \\`sbatch\\`. To chain jobs, use --after" >&2
exit 1
"""
_MODULE = """#!/bin/sh
mkdir {marker} 2>/dev/null && echo "gpuhop: there is no \\`module\\` here, so \\`${{0##*/}} $*\\` and any later one did nothing" >&2
exit 0
"""  # noqa: E501


class EmulatedJob(NamedTuple):
    """This is what the commands need to know beyond the variables. It is the content of the file JOB."""

    gpu_variable: str
    may_requeue: bool
    record: Dict[str, str]  # For `scontrol show job`.


def read_job() -> EmulatedJob:
    return files.known_fields(EmulatedJob, files.read_json(state_path(JOB)))


def state_path(name: str) -> str:
    return f"{os.environ[STATE_VARIABLE]}/{name}"


def first_job_id(job_id: str, submission: int) -> int:
    """Return the number that stands for a job's Slurm id. The elements of an array count on from it."""
    return _FIRST_ID + zlib.crc32(f"{job_id}-{submission}".encode()) % _FIRST_ID


def node_name() -> str:
    """Return a name of this machine at which a script's ranks can meet."""
    try:
        socket.getaddrinfo(os.uname().nodename, None)
    except (OSError, UnicodeError):
        return "localhost"
    return os.uname().nodename


def variables(directives: AnyDirectives, node: str, gpus: Sequence[str]) -> Dict[str, str]:
    """Return what Slurm would tell a script of its node and its resources."""
    asked = request.of({**directives, "nodes": "1"})
    cpus, tasks = str(asked.cpus or asked.tasks_per_node), str(asked.tasks_per_node)
    found = {
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), node),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), "1"),
        **dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"), "0"),
        **dict.fromkeys(("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), cpus),
        "SLURM_TASKS_PER_NODE": tasks,
    }
    if directives.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        found.update(SLURM_NTASKS=tasks, SLURM_NPROCS=tasks)
    for name in ("ntasks-per-node", "cpus-per-task", "cpus-per-gpu", "gpus-per-task", "gpus-per-node", "gpus"):
        if directives.get(name):
            found["SLURM_" + name.upper().replace("-", "_")] = directives[name] or ""
    if len(gpus) != asked.gpus:  # -g has overridden the script.
        found.update({name: str(len(gpus)) for name in found.keys() & {"SLURM_GPUS", "SLURM_GPUS_PER_NODE"}})
        found.pop("SLURM_GPUS_PER_TASK", None)
    if gpus:
        found.update(SLURM_GPUS_ON_NODE=str(len(gpus)), SLURM_JOB_GPUS=",".join(gpus))
    for name, variable in (("mem", "NODE"), ("mem-per-cpu", "CPU"), ("mem-per-gpu", "GPU")):
        if name in directives:
            found[f"SLURM_MEM_PER_{variable}"] = str(request.value(directives, name, values.megabytes))
    return found


def array_variables(array: values.Array) -> Dict[str, str]:
    """Return the variables that all elements of an array share, apart from its id."""
    numbers = {"COUNT": len(array.indices), "MIN": array.indices[0], "MAX": array.indices[-1], "STEP": array.step}
    return {f"SLURM_ARRAY_TASK_{name}": str(number) for name, number in numbers.items()}


def install_commands(job_folder: str, start: str, env: Mapping[str, str]) -> str:
    """Write the programs that stand for Slurm's, and for a missing `module`. Return their folder, for PATH."""
    folder = f"{job_folder}/{paths.slurm_commands(start)}"
    os.makedirs(folder, exist_ok=True)
    runner = " ".join(map(shlex.quote, [sys.executable, "-I", "-S", f"{job_folder}/{paths.RUNNER}"]))
    programs = {name: f'#!/bin/sh\nexec {runner} {name} "$@"\n' for name in ("srun", "scontrol")}
    if not which("sbatch", env.get("PATH", "")):
        programs["sbatch"] = _SBATCH
    if not which("module", env.get("PATH", "")):  # A shell function of that name outranks this program anyway.
        text = _MODULE.format(marker=shlex.quote(f"{job_folder}/{paths.NO_MODULES}"))
        programs.update({name: text for name in ("module", "ml") if not which(name, env.get("PATH", ""))})
    for name, text in programs.items():
        files.write_atomically(f"{folder}/{name}", os.fsencode(text), sync=False, mode=0o777)
    return folder


def is_srun(argv: Sequence[str]) -> bool:
    """Tell whether a process's arguments are those of the emulated `srun`."""
    return any(word.endswith(paths.RUNNER) and following == "srun" for word, following in zip(argv, argv[1:]))


def refuse(message: str) -> "NoReturn":
    """End a command that was asked for what it cannot do. The script then fails, even if it goes on."""
    open(state_path(REFUSED), "w").close()
    sys.exit(f"gpuhop: {message}")
