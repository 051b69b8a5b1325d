"""This module prints the output of `--dry-run`."""

from ..jobs.create.draft import Draft
from ..jobs.create.sources import first_tasks
from ..model.parsers import show_size
from ..remote.system import formatting
from . import confirm, output, script_plan

_TASKS_SHOWN = 20


def show(draft: Draft) -> None:
    """Print what a draft would run. If it has a batch script, stdout is that script with the rest as comments."""
    job, plan = draft.job, draft.plan
    tasks = first_tasks(draft.source, _TASKS_SHOWN)
    fields = {
        "name": job.name,
        "target": draft.handle.record.target.name,
        "plan": plan.description,
        "workdir": job.workdir,
    }
    if plan.container:
        fields["container"] = plan.container
    script = plan.scripts[0][1] if plan.scripts else None
    if draft.options.get("json"):
        more = {"settings": plan.submission.settings._asdict(), "total": job.total, "script": script}
        more.update(stages=job.stages, cost_per_hour=plan.rate * job.shards or None, terms=dict(_plan_rows(draft)))
        more.update(search=job.tasks.get("search"))
        if draft.batch_script:
            more.update(settings=script_plan.settings_of_an_element(draft)._asdict(), toml=script_plan.named_job(draft))
        output.show_json({"dry_run": True, **fields, **more, "commands": [task.argv for task in tasks]})
        return
    if plan.rate:
        del fields["plan"], fields["container"]
    lines = [
        f"{name + ':':<10} {output.one_line(value)}"
        for name, value in [*fields.items(), *_plan_rows(draft), *_details(draft)]
    ]
    for number, task in enumerate(tasks):
        index = f"{output.task_label(task)}  " if draft.batch_script and task.parameters else ""
        lines.append(f"{number:>5}  {index}{output.command_line(task)}")
    if job.total > len(tasks):
        lines.append(f"       and {job.total - len(tasks):,} more")
    if draft.batch_script:
        lines += ["", "As a job of gpuhop.toml:", *map(output.one_line, script_plan.named_job(draft).splitlines())]
    if script and script.startswith("{"):  # JSON has no comments.
        output.say("\n".join(["the plan:", *lines]))
        lines = []
    output.show([script, *(f"# {line}" for line in lines)] if script else lines)


def _plan_rows(draft: Draft) -> list[tuple[str, str]]:
    """Return the rows about a paid job's price, or for a free job, one row for each stage."""
    if draft.plan.rate:
        return confirm.rows(draft.planned)
    return [(stage.job.name, stage.plan.description) for stage in draft.planned[:-1]]


def _details(draft: Draft) -> list[tuple[str, str]]:
    """Return the rows about the job's snapshot, limits, setup, variables, files and tasks."""
    settings, rows = draft.plan.submission.settings, script_plan.rows(draft) if draft.batch_script else []
    if snapshot := draft.workspace.snapshot:
        files = formatting.count(len(snapshot.manifest["files"]), "file")
        rows.append(("snapshot", f"{files}, {show_size(snapshot.size)}, from {snapshot.root}"))
    limits = (("time", settings.time), ("task-time", settings.task_time), ("task-idle", settings.task_idle))
    rows += [(name, formatting.duration(seconds)) for name, seconds in limits if seconds]
    if search := draft.job.tasks.get("search"):
        rows.append(
            ("samples", f"{search['samples']:,} by --sampler {search['sampler']}, --sample-seed {search['seed']}")
        )
    rows += [(name, getattr(settings, name)) for name in ("minimize", "maximize", "prune") if getattr(settings, name)]
    if settings.retries:
        rows.append(("retries", str(settings.retries)))
    if draft.python_env:
        rows.append(
            ("python-env", f"{draft.python_env.title}, for Python {draft.python_env.python or 'of any version'}")
        )
    rows += [("setup", command) for command in (*settings.target_setup, *settings.setup)]
    rows += [("env", f"{name}={value}") for name, value in settings.env.items()]
    rows += [("secret", name) for name in settings.secrets]
    rows += [("after", job_id) for job_id in draft.job.after]
    rows += [(name, value) for name, value in (("notify", settings.notify), ("on-end", settings.on_end)) if value]
    rows += [("data", path) for path in draft.job.inputs] + [("keep", pattern) for pattern in draft.job.keep]
    return [*rows, ("tasks", f"{draft.job.total:,}")]
