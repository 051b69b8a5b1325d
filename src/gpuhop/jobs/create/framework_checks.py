"""These checks find, before a job is submitted, where its launcher or framework would not do what was asked."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ...remote.checks import command_text, launchers
from ...remote.checks.findings import Finding
from ...remote.jobdir import placeholders
from ...remote.jobdir.spec import Job, Settings
from ...remote.jobdir.tasks import fill
from . import sources

if TYPE_CHECKING:
    from .hydra_folders import TaskView

_HYDRA = re.compile(r"\bhydra\.main\s*\(|^from hydra import .*\bmain\b", re.MULTILINE)
_TASKS_TO_COMPARE = 2000


def check(
    job: Job, settings: Settings, source: sources.Source, commands: Sequence[Sequence[str]], folder: str
) -> list[Finding]:
    """Check the job's first commands, whose scripts are in `folder` on this machine."""
    # Where the tasks may all be on the first GPUs, only the node can tell.
    has_many_gpus = job.total > 1 and (settings.gpus or 0) > (settings.gpus_per_task or 1)
    found: list[Finding] = []
    scripts: dict[str, str] = {}
    for argv in commands:
        texts = command_text.of_shell(argv, folder)
        scripts.update(command_text.of_python(texts, folder))
        calls = launchers.find(argv, texts)
        if has_many_gpus and (finding := launchers.chosen_gpus(calls, None)):
            found.append(finding)
        if settings.mps and (finding := launchers.deepspeed_without_numbers(calls)):
            found.append(finding)
        if job.kind == "run" and (settings.nodes or 1) > 1 and not settings.ranks_per_gpu:
            found += launchers.separate_nodes(calls, texts)
        if job.kind == "run" and ((settings.nodes or 1) > 1 or settings.ranks_per_gpu):
            found += launchers.repeated_steps(calls)
    if job.total > 1 and (uses := command_text.search(_HYDRA, scripts)):
        from . import hydra_folders

        script = uses[0]
        tasks = _tasks_that_run(script, job, source, settings.env, folder)
        found += hydra_folders.check(script, f"{folder}/{script}", scripts[script], tasks, job.task_dirs)
    return list(dict.fromkeys(found))


def _tasks_that_run(
    script: str, job: Job, source: sources.Source, env: Mapping[str, str], folder: str
) -> Iterator["TaskView"]:
    """Yield the first tasks that run the script, with their placeholders filled."""
    tasks = sources.task_list(source)
    module = script.removeprefix("src/").removesuffix(".py").removesuffix("/__main__").replace("/", ".")
    for number in range(min(job.total, _TASKS_TO_COMPARE)):
        task = tasks[number]
        values = placeholders.values("", job.id, number, task.parameters)
        argv = fill(task.argv, values)
        texts = command_text.of_shell(argv, folder)
        calls = [
            line for text in texts.values() for line in text.split("\n") if script in line or f"-m {module}" in line
        ]
        if calls:
            own = {"GPUHOP_OUT": values[placeholders.OUT], "GPUHOP_TASK": str(number), "LAUNCHER_JID": str(number)}
            yield number, calls, {**dict(zip(env, fill(list(env.values()), values), strict=True)), **own}
