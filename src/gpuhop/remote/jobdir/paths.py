"""These are the paths within a job folder. `docs/reference/job-folder.md` describes each."""

from typing import Iterable, List, Optional, Tuple

JOB = "job.json"
TASKS = "tasks.jsonl"
CALLS = "calls.bin"
SCRIPT = "script"
NO_MODULES = "no-modules"
RUNNER = "runner.pyz"
MANIFEST = "code.json"
PYTHON_ENV = "python-env.json"
SAMPLER_ENV = "sampler-env.json"
PYTHON_PROJECT = "python-project"
PYTHON_LAYERS = "python-layers"
CODE = "code"
SEED = "seed"
NEWER_THAN_SNAPSHOT = "seed/newer.json"
FETCHED = "fetched.jsonl"
LOGS = "logs"
OUT = "out"
RESULTS = f"{OUT}/.results"
WORK = "work"
STARTS = "starts"
SUBMISSIONS = "submissions"
NOTIFY = f"{SUBMISSIONS}/notify"
NOTIFY_ATTEMPTS = f"{NOTIFY}."  # The start of their names.
ON_END_LOG = f"{SUBMISSIONS}/on-end.log"
INHERITED = "inherited"
DOWNLOADS = "gpuhop-out"  # In the folder that a job was submitted from, which a local job also works in.
CARRIED_OVER = -1  # The attempt before the first: that in which the task succeeded in the job that this one is --from.


def stage(job: str, name: str) -> str:
    """Return the id or the folder of a job's stage, given the job's own id or folder."""
    return f"{job}-{name}"


def unique_name(job_id: str, number: int, shard: int) -> str:
    """Return a shard's name at the scheduler, by which it can be found even if its id never reached us."""
    return f"gpuhop-{job_id}-{number}" + (f"-{shard}" if shard else "")


def element_name(array: str, index: int) -> str:
    """Return the name or the id of an array's element, given that of the array."""
    return f"{array}_{index}"


def array_name(element: str) -> str:
    """Return the name or the id of the array that an element belongs to. Any other comes back as it is."""
    return element.partition("_")[0]


def submission(number: int) -> str:
    return f"{SUBMISSIONS}/{number}.json"


def cancellation(number: int) -> str:
    return f"{SUBMISSIONS}/{number}.cancel"


def change(number: int) -> str:
    return f"{SUBMISSIONS}/change.{number}.jsonl"


def blocked(number: int) -> str:
    return f"{SUBMISSIONS}/{number}.blocked"


def notify_attempt(token: str, number: int) -> str:
    return f"{NOTIFY_ATTEMPTS}{token}.{number}"


def native_id(number: int, shard: int) -> str:
    return f"{SUBMISSIONS}/{number}.{shard}.id"


def script(number: int, shard: int, suffix: str) -> str:
    return f"{SUBMISSIONS}/{number}.{shard}.{suffix}"


def scheduler_log(number: int, shard: int, element: Optional[int] = None) -> str:
    """Return the scheduler's log of a shard. In a native array it goes by the element's index."""
    return f"{SUBMISSIONS}/{number}.{shard}.log" if element is None else f"{scheduler_log(number, 0)}.{element}"


def native_state(number: int, shard: int) -> str:
    return f"{SUBMISSIONS}/{number}.{shard}.verdict"


def pull_failure(number: int, shard: int) -> str:
    return f"{SUBMISSIONS}/{number}.{shard}.pull-failure"


def pod_record(number: int, shard: int) -> str:
    return f"{SUBMISSIONS}/{number}.{shard}.pod"


def pod_spec(number: int, shard: int) -> str:
    return f"{SUBMISSIONS}/{number}.{shard}.order"


def unpacked(number: int) -> str:
    return f"{SUBMISSIONS}/{number}.unpacked"


def exit_manifest(number: int, shard: int) -> str:
    return f"{SUBMISSIONS}/{number}.{shard}.closing"


def secrets(number: int, shard: int) -> str:
    return f"{SUBMISSIONS}/{number}.{shard}.secrets"


def task_log(task: int, attempt: int, member: int = 0) -> str:
    """Return the log of one attempt. A member is a node or a rank of a task that has several."""
    if attempt == CARRIED_OVER:
        return f"{LOGS}/{task}.carried.log"
    return f"{LOGS}/{task}.{attempt}.{member}.log" if member else f"{LOGS}/{task}.{attempt}.log"


def start_name(shard: int, number: int) -> str:
    return f"{shard}.{number}"


def parse_start(name: str) -> Tuple[int, int]:
    """Return the shard and the number in a start's name."""
    shard, number = name.split(".")
    return int(shard), int(number)


def starts_in_order(names: Iterable[str]) -> List[str]:
    """Return the starts among the entries of `starts/`, by shard and then oldest first."""
    return sorted((n for n in names if all(p.isdigit() for p in n.partition(".")[::2])), key=parse_start)


def newest_starts(names: Iterable[str]) -> List[str]:
    """Return the last start of each shard, given starts that are in order."""
    return list({parse_start(name)[0]: name for name in names}.values())


def owner(start: str) -> str:
    return f"{STARTS}/{start}/owner.json"


def journal(start: str) -> str:
    return f"{STARTS}/{start}/journal.jsonl"


def summary(start: str) -> str:
    return f"{STARTS}/{start}/summary.json"


def runner_log(start: str) -> str:
    return f"{STARTS}/{start}/runner.log"


def usage(start: str) -> str:
    return f"{STARTS}/{start}/usage.jsonl"


def script_output(start: str) -> str:
    return f"{STARTS}/{start}/script-output.jsonl"


def slurm_commands(start: str) -> str:
    return f"{STARTS}/{start}/bin"


def warm_log(start: str) -> str:
    return f"{STARTS}/{start}/warm.log"


def sampler_log(start: str) -> str:
    return f"{STARTS}/{start}/sampler.log"


def setup_log(start: str, node: int) -> str:
    return f"{STARTS}/{start}/setup.{node}.log"


def environment(start: str) -> str:
    return f"{STARTS}/{start}/environment.json"


def attach_address(start: str, node: int) -> str:
    return f"{STARTS}/{start}/door.{node}.json"


def wake_address(start: str) -> str:
    return f"{STARTS}/{start}/wake.json"


def last_attached(start: str) -> str:
    return f"{STARTS}/{start}/visited"


def inspection_request(number: int) -> str:
    return f"{SUBMISSIONS}/{number}.look"


def inspection(start: str) -> str:
    return f"{STARTS}/{start}/look.json"
