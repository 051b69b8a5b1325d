"""These functions turn a command, a file, a grid or a table into a job's tasks."""

import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple

from ...model import grid
from ...model.options import Options
from ...model.target import Target
from ...remote.jobdir.tasks import Task, TaskList
from ...remote.search.space import Search
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json, dumps, loads
from . import samples

OPTIONS = {"file", "command", "param", "table", "samples", "wandb"}

_LAUNCHERS = re.compile(r"python[\d.]*|uv|run|torchrun|bash|sh|env|accelerate|launch|-.*|\w+=.*|[\d.]+")


class Source(NamedTuple):
    """A `Source` holds a new job's tasks, in the form in which its folder stores them."""

    tasks: Json
    total: int
    rows: IO[bytes] | None  # The content of tasks.jsonl.
    name: str  # For a job that was given none.
    calls: IO[bytes] | None = None  # The content of calls.bin.
    script: bytes | None = None  # The text of a batch script.


Maker = Callable[[Target, Options], Source]


def read(kind: str, options: Options, warn: Callable[[str], None]) -> Source:
    """Return the tasks that the options describe, or refuse options that do not go together."""
    command = options.get("command")
    if "file" in options:
        if extra := [name for name in ("command", "param", "table", "samples") if name in options]:
            what = "a command" if extra[0] == "command" else f"--{extra[0]}"
            raise GpuhopError(f"-f takes its commands from the file, so it cannot go with {what}")
        samples.new_search({}, options)
        return from_file(options["file"], options.get("format", "lines"), warn)
    _refuse_format(options)
    if kind == "sweep" and not (command and options.keys() & {"param", "table"}):
        raise GpuhopError(
            "a sweep needs a file of commands, or parameters and a command:\n"
            "  gpuhop sweep -f commands.txt\n  gpuhop sweep -p seed=0..3 -- python train.py --seed {seed}"
        )
    command = _command(options)
    axes, space = samples.split(options.get("param", []), "samples" in options, warn)
    search = samples.new_search(space, options)
    return from_command(command, axes, search, options.get("table"), _variables(options), warn)


def from_parameters_of_parent(
    options: Options, names: list[str], rows: IO[bytes], total: int, warn: Callable[[str], None]
) -> Source:
    """Return a task with the options' command for each row of parameters of the job that this one is --from."""
    _refuse_format(options)
    samples.new_search({}, options)
    argv = _command(options)
    grid.check_length(argv)
    for mistake in [*grid.bare_names_in_variables(_variables(options), names), *grid.likely_mistakes(argv, [], names)]:
        warn(mistake)
    return Source({"argv": argv, "columns": names, "axes": []}, total, rows, _name_of_command(argv))


def _refuse_format(options: Options) -> None:
    if "format" in options:
        raise GpuhopError("--format says how to read the file given to -f, and there is none")


def _command(options: Options) -> list[str]:
    command: list[str] = options.get("command", [])
    if not command or not command[0]:
        raise GpuhopError("there is no command to run. It goes after --, as in: gpuhop run -- python train.py")
    return command


def check_placeholders(source: Source, options: Options, warn: Callable[[str], None]) -> None:
    """Check the placeholders that begin with `{gpuhop.`, in the first task's command and in -e values."""
    first = task_list(source)[0]
    argv = [] if source.tasks.get("is_map") else source.tasks.get("argv") or first.argv
    grid.check_own_placeholders([*argv, *_variables(options).values()], list(first.parameters), warn)


def check_inherited(source: Source, options: Options, former_variables: Mapping[str, str]) -> None:
    """Refuse a parameter of the job that this one is --from, if only an -e of that job used it."""
    texts = [*source.tasks.get("argv", []), *_variables(options).values()]
    used = grid.placeholders([*source.tasks.get("argv", []), *grid.parameters_used(texts)])
    formerly_used = grid.placeholders(grid.parameters_used(list(former_variables.values())))
    unused = [name for name in task_list(source)[0].parameters if name in formerly_used and name not in used]
    if unused and "wandb" not in source.tasks:
        raise GpuhopError(
            f"--from does not take over -e, so nothing uses the parameter '{unused[0]}'. Give that -e again"
        )


def _variables(options: Options) -> dict[str, str]:
    return dict([*options.get("smoke-env", []), *options.get("env", [])])


def task_list(source: Source) -> TaskList:
    if source.rows:
        source.rows.seek(0)
    return TaskList(source.tasks, lambda name: source.rows or io.BytesIO())


def first_tasks(source: Source, most: int) -> list[Task]:
    tasks = task_list(source)
    return [tasks[number] for number in range(min(most, source.total))]


def warn_of_gpu_choice(arguments: list[str], setup: Sequence[str], warn: Callable[[str], None]) -> None:
    """Warn if a command or --setup sets CUDA_VISIBLE_DEVICES."""
    choice = re.compile(r"(?<![\w$])CUDA_VISIBLE_DEVICES=(?![\"']?\$\{?CUDA_VISIBLE)")
    if any(map(choice.search, arguments)):
        warn("a command sets CUDA_VISIBLE_DEVICES itself, so it will not run on the GPU that it is given. Remove that")
    if any(map(choice.search, setup)):
        warn("--setup sets CUDA_VISIBLE_DEVICES, but each task gets its own. To choose GPUs, export it before gpuhop")


def from_file(path: str, file_format: str, warn: Callable[[str], None]) -> Source:
    from . import task_file

    rows = scratch()
    with scratch() as spool:
        counts = task_file.convert(path, file_format, spool, rows, warn)
    return Source({"lines": counts.lines}, counts.tasks, rows, "sweep" if path == "-" else stem(path))


def from_command(
    argv: list[str],
    axes: list[grid.Axis],
    search: Search | None,
    path: str | None,
    env: dict[str, str],
    warn: Callable[[str], None],
) -> Source:
    """Return a task for each combination of a row of the table at `path`, a sample and the values of the axes."""
    drawn = list(search.space) if search else []
    for hint in grid.bare_names_in_variables(env, [*drawn, *(axis.name for axis in axes)]):
        warn(hint)
    uses = [*argv, *grid.parameters_used([*argv, *env.values()])]
    columns: dict[str, str] = {}
    rows, row_count = None, 1
    if path is not None:
        from . import table

        rows = scratch()
        columns, row_count, unused = table.convert(path, uses, rows, warn)
        for hint in grid.bare_names_in_variables(env, [*columns, *unused]):
            warn(hint)
        if unused:
            grid.check_filled(uses, [*columns, *drawn, *(axis.name for axis in axes)], unused)
    if twice := [name for name in drawn if name in columns]:
        raise GpuhopError(f"the parameter '{twice[0]}' is given twice")
    columns.update(dict.fromkeys(drawn, ""))
    total = grid.check_grid(uses, axes, columns, row_count * (search.samples if search else 1))
    if axes or columns:
        for oddity in grid.likely_mistakes(argv, axes, [*columns, *(axis.name for axis in axes)]):
            warn(oddity)
    tasks: Json = {"argv": argv, "columns": list(columns), "axes": [axis.to_json() for axis in axes]}
    if search:
        tasks["search"], rows = search.to_json(), _with_samples(rows, search)
    return Source(tasks, total, rows, _name_of_command(argv))


def _name_of_command(argv: Sequence[str]) -> str:
    """Return a job name made from the script that a command runs."""
    script = next((argument for argument in argv if not _LAUNCHERS.fullmatch(os.path.basename(argument))), argv[0])
    return stem(script if re.fullmatch(r"[\w./+-]+", script) else argv[0])


def _with_samples(table: IO[bytes] | None, search: Search) -> IO[bytes]:
    """Return a row for each sample, or with a table, for each pair of a sample and one of its rows."""
    if table:
        table.seek(0)
    others = [loads(line) for line in table] if table else [[]]
    rows = scratch()
    for sample in samples.draw(search, search.space):
        rows.writelines(dumps([*other, *sample.values()]) for other in others)
    return rows


def stem(path: str) -> str:
    """Return a job name made from a file's name."""
    return re.sub(r"[^\w.+-]", "", os.path.splitext(os.path.basename(path))[0]).lstrip("-")[:40] or "job"


def scratch() -> IO[bytes]:
    """Return a new temporary file."""
    import tempfile

    return tempfile.TemporaryFile()
