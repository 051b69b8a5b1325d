"""These functions fit a diagnosis's advice to one job, so that each command in it works when it is typed."""

import math
import os
import re
import shlex
from typing import Any

from ...jobs.create import workspace
from ...jobs.handle import JobHandle
from ...model import options
from ...model.capabilities import Can
from ...model.status import Status
from ...remote.batch_script import request
from ...remote.checks.package_commands import ACTIVATES
from ...remote.diagnosis.root_cause import Diagnosis
from ...remote.jobdir import calls, paths
from ...remote.jobdir.batch_script import has_own_allocation
from ...remote.jobdir.spec import Job, Settings

_DEFAULT_MEMORY = "64G"
_ENV_FILES = ("environment.yml", "environment.yaml", "requirements.txt", "uv.lock")
_PLACE_HOLDER_FILE = re.compile(r"/(\.git\w+|\.keep|README[\w.]*)$")  # All that git has of an ignored folder.
_NOT_FOUND = re.compile(
    r"No such file|not found|NotFound|not exist|n't find|n't open|No module named|not a directory", re.I
)


def values(handle: JobHandle, status: Status) -> dict[str, str]:
    """Return what fills the placeholders of advice. One that does not apply to this job is left out."""
    record, can = handle.record, handle.backend.kind.capabilities
    found = {"job": record.id}
    if not status.shards:
        return found
    job, settings = handle.job, handle.settings(status)
    if not job.tasks.get("is_map"):
        found["new"] = new_job_command(handle, settings)
    if job.script:  # It goes after any option that a piece of advice adds.
        found["script"] = shlex.join(job.tasks["argv"])
    if not (job.snapshot or job.script or calls.holds_code(job)):
        found["again"] = f"gpuhop resume {record.id}"
    elif "new" in found:
        found["again"] = found["new"]
    if Can.RESOURCES in can and record.target.settings.get("mem_request") != "none":
        found["mem"] = f"{math.ceil(2 * settings.mem / (1 << 20))}M" if settings.mem else _DEFAULT_MEMORY
    if Can.REQUEUE in can and not settings.requeue and (has_own_allocation(job) or not job.script):
        found["requeue"] = "--requeue"
    if (settings.per_gpu or 1) > 1:
        found["per_gpu"] = str((settings.per_gpu or 1) // 2)
    if ((settings.per_gpu or 1) > 1 or settings.per_gpu_auto) and not settings.mps:
        found["mps"] = "--mps"
    if not settings.gpus and (settings.gpus == 0 or settings.slots):
        found["gpu"] = "-g 1"
    if settings.image or settings.pod_image:
        found["in_image"] = ""
    if handle.backend.disk_full_advice:
        found["disk_full"] = handle.backend.disk_full_advice
    found["time"] = _doubled((job.script and settings.task_time) or settings.time or status.seconds)
    found["task_time"] = _doubled(settings.task_time or settings.time)
    found["cost"] = str(math.ceil(2 * (settings.cost_limit or 1)))
    found.update(_ways_to_install(handle, settings))
    return found


def _ways_to_install(handle: JobHandle, settings: Settings) -> dict[str, str]:
    """Return the one way to add a package that keeps those which the job has."""
    if any(map(ACTIVATES.search, settings.setup)):
        return {"pip_install": "pip install"}
    listed = None if handle.job.python_env else _env_file(handle)
    if listed:
        return {"env_file": shlex.quote(listed)}
    return {"pip": "--pip"} if handle.job.python_env or settings.image or settings.pod_image else {}


def new_job_command(handle: JobHandle, settings: Settings) -> str:
    """Return the command that runs the job's tasks with the current code. --from takes over none of its options."""
    job = handle.job
    command = "sbatch" if job.script else job.kind
    argv = ["gpuhop", command, "--from", job.id, *(["--unfinished"] if job.kind == "sweep" else [])]
    argv += options.to_arguments(_beyond_script(job, settings), command, handle.backend.kind.capabilities)
    return shlex.join(argv + _job_arguments(job, handle.backend.kind.is_local))


def _beyond_script(job: Job, settings: Settings) -> Settings:
    """Return the settings without those that the job's batch script gives, which may have been edited since."""
    if not job.script:
        return settings
    given = settings.directives or {}
    asked = request.of(given)
    if not has_own_allocation(job):  # The job's own time follows from that of an element.
        settings = settings._replace(time=settings.task_time, task_time=None)
    if settings.gpus_per_task == asked.gpus:
        settings = settings._replace(gpus_per_task=None)
    if (settings.gpus, settings.gpu_type) == (asked.gpus, asked.gpu_type):
        settings = settings._replace(gpus=None)
    of_script = {**asked._asdict(), **{name: given.get(name) for name in ("partition", "account", "qos")}}
    names = ("nodes", "cpus", "mem", "time", "partition", "account", "qos")
    same: dict[str, Any] = {name: None for name in names if getattr(settings, name) == of_script[name]}
    return settings._replace(**same)


def for_left_out_file(handle: JobHandle, found: Diagnosis) -> Diagnosis:
    """Return the diagnosis, changed if what the program could not find is a file that the snapshot left out."""
    texts = [line.text for line in found.evidence if _NOT_FOUND.search(line.text)]
    if not (texts and handle.job.snapshot):
        return found
    manifest = handle.manifest
    root, workdir = manifest.get("root"), handle.job.workdir
    if root is None or os.path.isabs(workdir):
        return found
    present = [*manifest["files"], *manifest["links"]]
    present = [path for path in present if not _PLACE_HOLDER_FILE.search(path)]
    for path in _named_paths(texts, f"{os.path.basename(handle.record.folder)}/", workdir):
        top = _top_left_out(path, present) if os.path.exists(f"{root}/{path}") else None
        if top:
            typed = shlex.quote(os.path.relpath(top, workdir))
            lines = (
                []
                if workspace.is_here(handle.backend)
                else [f"Copy it there: gpuhop cp {typed} {handle.record.target.name}:{typed}"]
            )
            lines += [f"Name it as an input, with --data {typed}", f"To run it so: {{new}} --data {typed}"]
            summary = (
                f"{path} is missing from the job's snapshot, which leaves out files that are ignored or may be secret."
            )
            return found._replace(summary=summary, fix="\n".join(lines))
    return found


def for_module_in_image(settings: Settings, found: Diagnosis) -> Diagnosis:
    """Return the diagnosis of a failed --setup, changed if it tried to load one of the site's modules in an image."""
    if not settings.image or not any(re.search(r"\b(module|ml): .*not found", line.text) for line in found.evidence):
        return found
    return found._replace(
        summary="It runs inside the image, which has no `module`.",
        fix="Load the module in the target's `setup`, which runs outside. Its variables arrive, but not its PATH\n"
        "For its programs, add --mount with their folder, and --setup 'export PATH=FOLDER/bin:$PATH'",
    )


def for_own_module(handle: JobHandle, found: Diagnosis) -> Diagnosis:
    """Return the diagnosis, changed if the missing module is one of the project's, and so is not to be installed."""
    missing = re.match(r"The Python module (\w+) is not", found.summary)
    origin = handle.record.origin
    for folder in (".", "src") if missing and origin else ():
        if missing and any(
            os.path.exists(f"{origin}/{folder}/{missing[1]}{ending}") for ending in (".py", "/__init__.py")
        ):
            summary = f"The project's own module {missing[1]} is not on Python's path."
            return found._replace(summary=summary, fix=f"Add its folder: gpuhop resume {{job}} -e PYTHONPATH={folder}")
    return found


def _named_paths(texts: list[str], job_folder: str, workdir: str) -> list[str]:
    """Return the paths within the project that those lines may name."""
    named = []
    for text in texts:
        if module := re.search(r"No module named '([\w.]+)'", text):
            named += [module[1].replace(".", "/") + suffix for suffix in (".py", "")]
        named += re.findall(r"""['"]([^'"]+)['"]""", text) + re.findall(r"""[^\s'":,()]*[./][^\s'":,()]*\w""", text)
    in_copy = re.compile(rf".*/{re.escape(job_folder)}(?:{paths.CODE}|{paths.WORK}/\d+)/")
    found = (
        os.path.normpath(in_copy.sub("", path) if in_copy.match(path) else os.path.join(workdir, path))
        for path in named
    )
    return [path for path in found if not path.startswith(("/", "..")) and path != "."]


def _top_left_out(path: str, present: list[str]) -> str | None:
    """Return the highest folder above a path, or the path itself, of which the snapshot has nothing."""
    parts = path.split("/")
    for depth in range(1, len(parts) + 1):
        top = "/".join(parts[:depth])
        if top in present:
            return None
        if not any(each.startswith(f"{top}/") for each in present):
            return top
    return None


def _job_arguments(job: Job, is_local: bool) -> list[str]:
    """Return the options that a job's settings do not hold."""
    typed = {"data": job.inputs, **(job.typed or {}), "keep": job.keep}
    arguments = ["--jobs", str(job.shards)] if job.shards > 1 and not has_own_allocation(job) else []
    if not job.snapshot and not is_local:
        arguments.append("--in-place")
        typed["workdir"] = job.workdir
    for name, value in typed.items():
        for each in [value] if isinstance(value, str) else value:
            arguments += options.with_value(name, each)
    return arguments


def _env_file(handle: JobHandle) -> str | None:
    """Return the file that describes the project's Python environment, if the job's first folder has one."""
    origin = handle.record.origin
    name = next((name for name in _ENV_FILES if origin and os.path.exists(f"{origin}/{name}")), None)
    return "pyproject.toml" if name == "uv.lock" else name


def _doubled(seconds: float | None) -> str:
    return f"{max(math.ceil(2 * (seconds or 0) / 60), 1)}m"
