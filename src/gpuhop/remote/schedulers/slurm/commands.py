"""Run Slurm's commands: submit at most once, ask about many jobs at a time, cancel."""

import contextlib
import os
import pwd
import re
import time
from typing import Dict, List, Optional, Sequence, Tuple

from ...host import file_access
from ...jobdir import paths, shard_state, starts, submissions
from ...system import files, login
from ...system.commands import Completed, run_command, which
from ...system.errors import GpuhopError
from ...system.files import Json
from . import job_log

CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
ENDED = ("COMPLETED", "FAILED", *job_log.MEANINGS)

_TIMEOUT_SECONDS = 120.0
_LOG_TAIL_BYTES = 8192
# What an enclosing job, or a taste in formats, would leak into ours.
_LEAKS = re.compile(
    r"SLURM(?!_CONF|_CLUSTERS$|_JWT$)|SRUN_|PMIX?_|SQUEUE_|SACCT_|SINFO_|SCANCEL_|GPUHOP_(JOB|TASK|START)$"
)
_USERS_DEFAULTS = ("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_CONSTRAINT")
_SUBMITTED = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", re.M)
_UNCLEAR = re.compile(r"timed out|timeout|send/recv|Zero Bytes|receive failure|Connection reset|gave no answer", re.I)


def run(argv: Sequence[str], text: str = "", env: Optional[Dict[str, str]] = None) -> Completed:
    """A login shell can be slow, so it is consulted only if Slurm cannot be found without it."""
    if env is None:
        is_set_up = which(argv[0]) and ("SLURM_CONF" in os.environ or any(map(os.path.exists, CONFIGS)))
        env = dict(os.environ) if is_set_up else login.environment()
    program = which(argv[0], env.get("PATH", ""))
    if program is None:
        return Completed(127, "", f"{argv[0]} was not found on {os.uname().nodename}, even in a login shell")
    try:
        return run_command([program, *argv[1:]], _TIMEOUT_SECONDS, text, without_leaks(env))
    except GpuhopError as error:
        return Completed(1, "", str(error))


def without_leaks(env: Dict[str, str]) -> Dict[str, str]:
    return {name: value for name, value in env.items() if not _LEAKS.match(name)}


def user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def sbatch(script: str, *options: str) -> Completed:
    # SBATCH_* variables outrank the script, so only those about which it is silent may stay.
    env = {
        name: value
        for name, value in login.environment().items()
        if not name.startswith("SBATCH_") or (name in _USERS_DEFAULTS and f"#SBATCH --{name[7:].lower()}" not in script)
    }
    return run(["sbatch", *options], script, env)


def submit(
    folder: str, submission: Json, scripts: List[Tuple[int, str]], secrets: Dict[str, str], token: str
) -> Optional[str]:
    """`scripts` pairs each shard with its script. Returns a doubt, if it is unknown whether Slurm took one."""
    number, accepted = submission["number"], 0
    if not submissions.claim(folder, submission, token):
        unconfirmed = [
            shard for shard, _ in scripts if not os.path.exists(f"{folder}/{paths.native_id(number, shard)}")
        ]
        is_queued = all(_look_for(paths.unique_name(os.path.basename(folder), number, shard)) for shard in unconfirmed)
        return None if is_queued else "the connection dropped while it was being submitted"
    try:
        for shard, script in scripts:
            files.write_atomically(f"{folder}/{paths.script(number, shard)}", os.fsencode(script), sync=False)
            if secrets:
                private = files.pack({"secrets": secrets})
                files.write_atomically(f"{folder}/{paths.secrets(number, shard)}", private, mode=0o600)
            answer = sbatch(script, "--parsable", *_dependency(submission.get("after")))
            ids = _SUBMITTED.findall(answer.out) if not answer.code else []
            if not ids and (answer.code <= 0 or _UNCLEAR.search(answer.output)):
                ids = _look_for(paths.unique_name(os.path.basename(folder), number, shard))
                if not ids:
                    return answer.output
            if not ids:
                raise GpuhopError(f"Slurm refused the job:\n{answer.err.strip() or answer.output}")
            accepted += 1
            with contextlib.suppress(OSError):  # It can be found by name.
                files.write_atomically(f"{folder}/{paths.native_id(number, shard)}", ids[-1].encode(), sync=False)
    except (GpuhopError, OSError) as error:
        if accepted:
            return f"{error}\nIt took the first {accepted} of the {len(scripts)} jobs; `resume` will submit the rest"
        submissions.withdraw(folder, number)
        raise
    return None


def _dependency(stage: Optional[str]) -> List[str]:
    if stage is None:
        return []
    number = shard_state.survey([stage])[0]["submission"]
    former = files.read_bytes(f"{stage}/{paths.native_id(number, 0)}").decode()
    return [f"--dependency=afterok:{former}", "--kill-on-invalid-dep=yes"]


def _look_for(name: str) -> List[str]:
    for pause in (0, 1, 2):  # A busy controller may still be working on it.
        time.sleep(pause)
        answer = run(["squeue", "-h", "-a", "-t", "all", "-u", user(), "-n", name, "-o", "%i"])
        if answer.code or answer.out.split():
            return [] if answer.code else answer.out.split()
    return []


def status(folders: List[str], remembered: Optional[Json]) -> Json:
    """A survey in which each shard also has what Slurm says, as "slurm". `remembered` saves asking again."""
    # Slurm first: once it says that a job has ended, the folder is final.
    queue = remembered or _queue()
    surveys = shard_state.survey(folders)
    shards = [
        (folder, number, shard)
        for folder, facts in zip(folders, surveys)
        for number, shard in enumerate(facts.get("shards", []))
    ]
    for folder, number, shard in shards:
        shard["name"] = paths.unique_name(os.path.basename(folder), shard["submission"], number)
        with contextlib.suppress(FileNotFoundError):
            shard["id"] = files.read_bytes(f"{folder}/{paths.native_id(shard['submission'], number)}").decode()
        saved = starts.read_optional(f"{folder}/{paths.native_state(shard['submission'], number)}")
        shard["slurm"] = queue["jobs"].get(shard["name"]) or saved
        shard["is_saved"] = saved is not None and saved["state"] == shard["slurm"]["state"]
    forgotten = [shard for _, _, shard in shards if not shard["slurm"] and shard["submission"]]
    if forgotten and not remembered:
        queue["jobs"].update(_accounting([shard["id"] for shard in forgotten if "id" in shard]))
        for shard in forgotten:
            shard["slurm"] = queue["jobs"].get(shard["name"])
    for folder, number, shard in shards:
        _look_at_ending(folder, number, shard, queue)
    return {"surveys": surveys, "queue": queue}


def _look_at_ending(folder: str, number: int, shard: Json, queue: Json) -> None:
    """Add what the folder tells of a shard that is not running, and tidy up after one that has ended."""
    state = shard["slurm"]["state"] if shard["slurm"] else None
    # A job that was submitted after we asked is not in the answer, and has not been forgotten.
    shard["is_new"] = (
        state is None and shard_state.submitted_at(folder, shard["submission"], number) >= queue["asked"] - 2
    )
    if state == "RUNNING" or shard["is_new"]:
        return
    if shard["starts"] and not (shard["summary"] or {}).get("ended"):
        shard["tasks"] = shard_state.count_tasks(folder, number, shard["starts"])
    if state is None or state in ENDED:
        log = os.fsdecode(_tail(f"{folder}/{paths.scheduler_log(shard['submission'], number)}"))
        shard["logged"] = job_log.ending(log)
        shard["last_words"] = (shard["started"] and shard_state.last_words(folder, shard["starts"][-1])) or "".join(
            log.strip().splitlines()[-1:]
        )
    # Slurm can show these for a moment before it requeues the job.
    in_queue = shard["name"] in queue["jobs"] and not (shard["slurm"] or {}).get("is_history")
    if in_queue and state in ("PREEMPTED", "NODE_FAIL") and _may_be_requeued(folder, number, shard["submission"]):
        return
    with contextlib.suppress(OSError):
        if state in ENDED and not shard["is_saved"]:
            path = f"{folder}/{paths.native_state(shard['submission'], number)}"
            files.write_atomically(path, files.pack(shard["slurm"]), sync=False)
        if state in ENDED or (state is None and not queue["error"] and "id" in shard):
            os.unlink(f"{folder}/{paths.secrets(shard['submission'], number)}")


def _may_be_requeued(folder: str, shard: int, submission: int) -> bool:
    return b"#SBATCH --requeue\n" in (file_access.read(f"{folder}/{paths.script(submission, shard)}") or b"")


def _tail(path: str) -> bytes:
    return file_access.read(path, -_LOG_TAIL_BYTES) or b""


def _queue() -> Json:
    asked = time.time()
    answer = run(["squeue", "-h", "-a", "-t", "all", "-u", user(), "-o", "%i|%T|%r|%j"])
    return {"asked": asked, "error": answer.output if answer.code else None, "jobs": parse_rows(answer.out)}


def _accounting(ids: List[str]) -> Dict[str, Json]:
    """Empty where the site keeps none."""
    if not ids:
        return {}
    answer = run(["sacct", "-n", "-P", "-X", "-j", ",".join(ids), "-o", "JobID,State,ExitCode,JobName"])
    # Accounting can lag, or miss an ending, and squeue has just said that these jobs are not live.
    return {name: dict(row, is_history=True) for name, row in parse_rows(answer.out).items() if row["state"] in ENDED}


def parse_rows(text: str) -> Dict[str, Json]:
    """Our jobs among rows of `id|state|reason|name`, by name."""
    rows = (line.strip().split("|", 3) for line in text.splitlines())
    return {
        row[3]: {"id": row[0], "state": row[1].split(" ")[0].rstrip("+"), "reason": row[2]}
        for row in rows
        if len(row) == 4 and row[3].startswith("gpuhop-")
    }


def cancel(folder: str, grace: float) -> None:
    """A running job is first asked to stop by itself, which keeps its grace period and MPS's safe order."""
    found = status([folder], None)
    if found["queue"]["error"]:
        submissions.mark_cancelled(folder, found["surveys"][0].get("submission", 0))
        raise GpuhopError(f"Slurm does not answer: {found['queue']['error']}\nThe job will stop itself if it runs")
    shards = found["surveys"][0].get("shards", [])
    live = [shard for shard in shards if shard["slurm"] and shard["slurm"]["state"] not in ENDED]
    for shard in live or shards:
        submissions.mark_cancelled(folder, shard["submission"])
    running = [shard for shard in live if shard["slurm"]["state"] == "RUNNING" and shard["started"]]
    _scancel([shard for shard in live if shard not in running])
    _scancel(running, "--batch", "--signal=USR2")
    deadline = time.monotonic() + grace + 15
    while time.monotonic() < deadline and not all(starts.has_ended(folder, shard["starts"][-1]) for shard in running):
        time.sleep(0.1)
    _scancel(running)
    for number, shard in enumerate(shards):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}/{paths.secrets(shard['submission'], number)}")


def _scancel(shards: List[Json], *options: str) -> None:
    if shards:
        answer = run(["scancel", *options, *(shard["slurm"]["id"] for shard in shards)])
        if answer.code and not options and not re.search("already complet|Invalid job id", answer.output):
            raise GpuhopError(f"scancel failed: {answer.output}")
