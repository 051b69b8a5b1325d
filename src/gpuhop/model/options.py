"""Every option of `run`, `sweep` and `resume`, declared once for the command line and for config files."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..formats.errors import GpuhopError
from ..formats.request import Settings
from . import grid, units

Options = Mapping[str, Any]  # Parsed values by long name. What was not given is absent.

START = ("run", "sweep")
ALWAYS = ("run", "sweep", "resume")
SWEEP = ("sweep",)
SWEEP_LIMIT = ("sweep", "resume")


class Option(NamedTuple):
    name: str
    commands: tuple[str, ...]
    help: str
    metavar: str | None = None  # None for a flag.
    parse: Callable[[str], Any] = str
    short: str | None = None
    repeats: bool = False


def _file_format(text: str) -> str:
    if text not in ("lines", "pylauncher"):
        raise ValueError(f"'{text}' is not a format. The formats are lines and pylauncher")
    return text


# fmt: off
OPTIONS = {option.name: option for option in (
    Option("file", SWEEP, "One bash command a line; - is standard input.", "FILE", short="-f"),
    Option("format", SWEEP, "How to read FILE: lines (the default) or pylauncher.", "FORMAT", _file_format),
    Option("param", SWEEP, "Values for {NAME}: a,b,c or 0..3. Several make a grid.", "NAME=VALUES",
           grid.parse_axis, "-p", repeats=True),
    Option("table", SWEEP, "A CSV or TSV file with a column for each {NAME}.", "FILE"),
    Option("on", START, "Where to run. The default is local.", "TARGET"),
    Option("name", START, "What to call the job.", "NAME", units.job_name),
    Option("gpus", ALWAYS, "The job's GPUs, not each task's; 0 for none. Left out: one for run, all for sweep.",
           "[TYPE:]N", units.gpus, "-g"),
    Option("per-gpu", SWEEP_LIMIT, "Tasks at once on each GPU.", "N", units.positive),
    Option("gpus-per-task", SWEEP_LIMIT, "GPUs for each task.", "K", units.positive),
    Option("slots", SWEEP_LIMIT, "Tasks at once, without GPUs.", "N", units.positive),
    Option("mps", ALWAYS, "Share each GPU through a private MPS daemon."),
    Option("share", ALWAYS, "Take GPUs even if they are busy."),
    Option("no-bind", ALWAYS, "Do not bind tasks to the cores nearest their GPU."),
    Option("time", ALWAYS, "Stop the job after this long, such as 3h30m.", "DURATION", units.time_limit, "-t"),
    Option("task-time", SWEEP_LIMIT, "Stop a task after this long.", "DURATION", units.time_limit),
    Option("retries", SWEEP_LIMIT, "Run a failed task up to N more times.", "N", units.whole_number),
    Option("grace", ALWAYS, "Time between TERM and KILL. The default is 10s.", "DURATION", units.pause),
    Option("workdir", START, "The folder that tasks start in.", "DIR"),
    Option("setup", START, "Bash to run once before any task, which inherits its exports.", "CMD", repeats=True),
    Option("env", ALWAYS, "Set a variable. It is stored with the job.", "NAME=VALUE", units.assignment, "-e",
           repeats=True),
    Option("secret", START, "Pass on a variable of yours without storing it.", "NAME", units.variable_name,
           repeats=True),
    Option("snapshot", START, "Run a frozen copy of the project, not the live folder."),
    Option("task-dirs", SWEEP, "Give each task its own copy of the project."),
    Option("data", START, "An input that a snapshot links to instead of copying.", "PATH", repeats=True),
    Option("detach", ALWAYS, "Start the job and return.", short="-d"),
    Option("dry-run", START, "Show what would run, and start nothing."),
    Option("yes", ALWAYS, "Answer yes to every question.", short="-y"),
    Option("json", ALWAYS, "Print one JSON value; the job's output stays in its logs."),
)}
# fmt: on

_GPU_OPTIONS = ("per-gpu", "gpus-per-task", "mps")
_PLAIN_SETTINGS = (
    "per-gpu",
    "gpus-per-task",
    "slots",
    "mps",
    "share",
    "time",
    "task-time",
    "retries",
    "grace",
)


def overlay(lower: Options, upper: Options) -> dict[str, Any]:
    """`upper` wins, and also displaces what cannot go with it. Variables and parameters merge by name."""
    displaced: set[str] = set()
    if _asks_for_no_gpus(upper):
        displaced.update(_GPU_OPTIONS, ["gpus"])
    if _gpu_options(upper):
        displaced.update(["slots"], ["gpus"] if _asks_for_no_gpus(lower) else [])
    if "file" in upper:
        displaced.update(["command", "param", "table"])
    if "command" in upper:
        displaced.update(["file", "format"])
    merged = {name: value for name, value in lower.items() if name not in displaced}
    for name, value in upper.items():
        if name in ("env", "param"):
            value = [pair for pair in merged.get(name, []) if pair[0] not in dict(value)] + value
        elif name == "secret":
            value = list(dict.fromkeys(merged.get(name, []) + value))
        merged[name] = value
    return merged


def to_settings(options: Options, base: Settings) -> Settings:
    """`base` with the options applied. Refuses those that contradict each other."""
    for_gpus = _gpu_options(options)
    if for_gpus and _asks_for_no_gpus(options):
        other = "--slots" if "slots" in options else "-g 0"
        raise GpuhopError(
            f"{other} runs without GPUs, so it cannot go with --{for_gpus[0]}. To share a GPU, use --per-gpu"
        )
    if _asks_for_no_gpus(options):
        base = base._replace(gpus=None, gpu_type=None, per_gpu=None, gpus_per_task=None, mps=False)
    if for_gpus:
        base = base._replace(slots=None, gpus=base.gpus or None)
    if options.keys() & {"slots", "per-gpu", "gpus-per-task"}:
        base = base._replace(tasks_per_node=None)
    changes = {name.replace("-", "_"): options[name] for name in _PLAIN_SETTINGS if name in options}
    if "gpus" in options:
        changes["gpu_type"], changes["gpus"] = options["gpus"]
    if "no-bind" in options:
        changes["bind"] = not options["no-bind"]
    settings = base._replace(
        env={**base.env, **dict(options.get("env", []))},
        setup=[*base.setup, *options.get("setup", [])],
        secrets=[*base.secrets, *options.get("secret", [])],
        **changes,
    )
    for name in settings.secrets:
        if name in settings.env:
            raise GpuhopError(f"{name} is given both by -e, which stores it, and by --secret. Choose one")
    if settings.gpus and settings.gpus % (settings.gpus_per_task or 1):
        raise GpuhopError(
            f"-g {settings.gpus} is the whole job's GPUs, so it must be a multiple of "
            f"--gpus-per-task {settings.gpus_per_task}"
        )
    return settings


def _asks_for_no_gpus(options: Options) -> bool:
    return "slots" in options or ("gpus" in options and options["gpus"].number == 0)


def _gpu_options(options: Options) -> list[str]:
    asked = ["gpus"] if "gpus" in options and options["gpus"].number else []
    return asked + [name for name in _GPU_OPTIONS if options.get(name)]
