"""Every option of `run`, `sweep` and `resume`, declared once for the command line and for config files."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..formats.errors import GpuhopError
from ..formats.request import Settings
from . import grid, units

Options = Mapping[str, Any]  # Parsed values by long name. What was not given is absent.

START = ("run", "sweep")
ALWAYS = ("run", "sweep", "resume")
RUN_LIMIT = ("run", "resume")
SWEEP = ("sweep",)
SWEEP_LIMIT = ("sweep", "resume")

SCHEDULER = "scheduler"
_GRACE_TO_SAVE_SECONDS = 60.0


class Option(NamedTuple):
    name: str
    commands: tuple[str, ...]
    help: str
    metavar: str | None = None  # None for a flag.
    parse: Callable[[str], Any] = str
    short: str | None = None
    repeats: bool = False
    needs: str | None = None  # A capability of the target's backend.


# fmt: off
OPTIONS = {option.name: option for option in (
    Option("file", SWEEP, "One bash command a line; - is standard input.", "FILE", short="-f"),
    Option("format", SWEEP, "How to read FILE: lines (the default) or pylauncher.", "FORMAT",
           units.one_of("lines", "pylauncher")),
    Option("param", SWEEP, "Values for {NAME}: a,b,c or 0..3. Several make a grid.", "NAME=VALUES",
           grid.parse_axis, "-p", repeats=True),
    Option("table", SWEEP, "A CSV or TSV file with a column for each {NAME}.", "FILE"),
    Option("on", START, "Where to run. The default is local.", "TARGET"),
    Option("name", START, "What to call the job.", "NAME", units.job_name),
    Option("gpus", ALWAYS, "The job's GPUs on each node, not each task's; 0 for none. Left out: one, or for a sweep "
           "without Slurm, all.",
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
    Option("save-signal", ALWAYS, "What tasks get, for TERM, when time is up.", "SIGNAL", units.signal_name),
    Option("nodes", ALWAYS, "Nodes. A run starts once on each; a sweep fills them all.", "N", units.positive),
    Option("ranks-per-gpu", RUN_LIMIT, "Start the command as srun ranks, N on each GPU.", "N", units.positive),
    Option("jobs", SWEEP, "Spread the sweep over N separately queued jobs.", "N", units.positive, needs=SCHEDULER),
    Option("cpus", ALWAYS, "CPUs on each node.", "N", units.positive, needs=SCHEDULER),
    Option("mem", ALWAYS, "Memory on each node, such as 32G.", "SIZE", units.size, needs=SCHEDULER),
    Option("partition", ALWAYS, "The Slurm partition.", "NAME", units.word, needs=SCHEDULER),
    Option("account", ALWAYS, "The Slurm account.", "NAME", units.word, needs=SCHEDULER),
    Option("qos", ALWAYS, "The Slurm QOS.", "NAME", units.word, needs=SCHEDULER),
    Option("sbatch", ALWAYS, "Any other flag for sbatch.", "ARG", repeats=True, needs=SCHEDULER),
    Option("requeue", ALWAYS, "Queue again after the time limit or a preemption.", needs=SCHEDULER),
    Option("max-requeues", ALWAYS, "How often. The default is 10.", "N", units.whole_number, needs=SCHEDULER),
    Option("image", START, "A container image: a file on the target, or a registry's name.", "IMAGE"),
    Option("mount", START, "A folder of the target to show in the image.", "SRC[:DST[:ro]]", units.mount,
           repeats=True),
    Option("workdir", START, "The folder that tasks start in.", "DIR"),
    Option("setup", START, "Bash to run once on each node; tasks inherit its exports.", "CMD", repeats=True),
    Option("env", ALWAYS, "Set a variable. It is stored with the job.", "NAME=VALUE", units.assignment, "-e",
           repeats=True),
    Option("secret", START, "Pass on a variable of yours without storing it.", "NAME", units.variable_name,
           repeats=True),
    Option("snapshot", START, "Run a frozen copy of the project, not the live folder."),
    Option("in-place", START, "Run in --workdir on the target, and send no snapshot."),
    Option("task-dirs", SWEEP, "Give each task its own copy of the project."),
    Option("data", START, "An input that a snapshot links to instead of copying.", "PATH", repeats=True),
    Option("keep", START, "What to bring home, into gpuhop-out/JOB.", "GLOB", units.pattern, repeats=True),
    Option("from", START, "Start from a copy of this job's outputs.", "JOB"),
    Option("unfinished", SWEEP, "With --from, run just the tasks that did not succeed there."),
    Option("detach", ALWAYS, "Start the job and return.", short="-d"),
    Option("dry-run", START, "Show what would run, and start nothing."),
    Option("yes", ALWAYS, "Answer yes to every question.", short="-y"),
    Option("json", ALWAYS, "Print one JSON value; the job's output stays in its logs."),
)}
# fmt: on

_GPU_OPTIONS = ("per-gpu", "gpus-per-task", "ranks-per-gpu", "mps")
# Options that become the setting of the same name, as they are.
_PLAIN_SETTINGS = {name for name in OPTIONS if name.replace("-", "_") in Settings._fields} - {"gpus", "env", "setup"}


def overlay(lower: Options, upper: Options) -> dict[str, Any]:
    """`upper` wins, and also displaces what cannot go with it. Variables and parameters merge by name."""
    displaced: set[str] = set()
    if _asks_for_no_gpus(upper):
        displaced.update(_GPU_OPTIONS, ["gpus"])
    if _gpu_options(upper):
        displaced.update(["slots"], ["gpus"] if _asks_for_no_gpus(lower) else [])
    if upper.get("in-place"):
        displaced.add("snapshot")
    if upper.get("snapshot"):
        displaced.add("in-place")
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
        base = base._replace(gpus=None, gpu_type=None, per_gpu=None, gpus_per_task=None, ranks_per_gpu=None, mps=False)
    if for_gpus:
        base = base._replace(slots=None, gpus=base.gpus or None)
    if options.keys() & {"slots", "per-gpu", "gpus-per-task"}:
        base = base._replace(tasks_per_node=None)
    changes = {name.replace("-", "_"): options[name] for name in _PLAIN_SETTINGS if name in options}
    if "gpus" in options:
        changes["gpu_type"], changes["gpus"] = options["gpus"]
    if "no-bind" in options:
        changes["bind"] = not options["no-bind"]
    if options.get("requeue") and base.grace == Settings().grace:
        changes.setdefault("grace", _GRACE_TO_SAVE_SECONDS)
    settings = base._replace(
        mounts=options.get("mount", base.mounts),
        env={**base.env, **dict(options.get("env", []))},
        setup=[*base.setup, *options.get("setup", [])],
        secrets=[*base.secrets, *options.get("secret", [])],
        **changes,
    )
    if settings.mounts and not settings.image:
        raise GpuhopError("--mount needs --image. Without one, the job sees the target's folders as they are")
    if "max-requeues" in options and not settings.requeue:
        raise GpuhopError("--max-requeues needs --requeue")
    for name in settings.secrets:
        if name in settings.env:
            raise GpuhopError(f"{name} is given both by -e, which stores it, and by --secret. Choose one")
    if settings.gpus and settings.gpus % (settings.gpus_per_task or 1):
        raise GpuhopError(
            f"-g {settings.gpus} is the whole job's GPUs, so it must be a multiple of "
            f"--gpus-per-task {settings.gpus_per_task}"
        )
    return settings


def check_capabilities(options: Options, capabilities: Collection[str], target: str) -> None:
    needy = [name for name, value in options.items() if name in OPTIONS and value is not False and OPTIONS[name].needs]
    if refused := [f"--{name}" for name in needy if OPTIONS[name].needs not in capabilities]:
        raise GpuhopError(
            f"the target {target} has no scheduler, so it cannot honour {', '.join(refused)}. "
            "Choose another with --on; in gpuhop.toml, such options go under [on.TARGET]"
        )


def _asks_for_no_gpus(options: Options) -> bool:
    return "slots" in options or ("gpus" in options and options["gpus"].number == 0)


def _gpu_options(options: Options) -> list[str]:
    asked = ["gpus"] if "gpus" in options and options["gpus"].number else []
    return asked + [name for name in _GPU_OPTIONS if options.get(name)]
