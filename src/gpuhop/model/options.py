"""This module declares each option of the commands that start a job once, for flags and for config files."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..remote.checks.findings import CODES
from ..remote.jobdir.spec import Settings
from ..remote.system.errors import GpuhopError
from . import grid, parsers
from .capabilities import Can

Options = Mapping[str, Any]  # Parsed values by long name. What was not given is absent.

# The sets of commands that take an option.
NEW_JOB = ("run", "sweep", "sbatch", "shell")
ALWAYS = ("run", "sweep", "sbatch", "shell", "resume")
RUN_SWEEP = ("run", "sweep")
RUN_SWEEP_RESUME = ("run", "sweep", "resume")
UNATTENDED = ("run", "sweep", "sbatch")
UNATTENDED_RESUME = ("run", "sweep", "sbatch", "resume")
RUN_SHELL = ("run", "shell")
SHELL = ("shell",)
RUN_RESUME = ("run", "resume")
SWEEP = ("sweep",)
SWEEP_EXTEND = ("sweep", "extend")
SWEEP_RESUME = ("sweep", "resume")
SWEEP_ARRAY = ("sweep", "sbatch")
SWEEP_ARRAY_RESUME = ("sweep", "sbatch", "resume")

SEARCH_OPTIONS = ("samples", "sampler", "sample-seed", "minimize", "maximize", "prune", "wandb")

COMMON_HEADING = "Common options"
OTHER_HEADING = "Other options"

_GRACE_TO_SAVE_SECONDS = 60.0


class Option(NamedTuple):
    """An `Option` is one flag and config key. `commands` take it, and a target must have the capability `needs`."""

    name: str
    commands: tuple[str, ...]
    help: str
    metavar: str | None = None  # None for a flag.
    parse: Callable[[str], Any] = str
    short: str | None = None
    repeats: bool = False
    needs: Can | None = None


# The options under their headings in --help, with the common ones first.
# fmt: off
OPTION_GROUPS = {
"Tasks": (
    Option("param", SWEEP_EXTEND, "Values for {NAME} in the command: a,b,c or 0..3. Several -p make a grid.",
           "NAME=VALUES", grid.parse_axis, "-p", repeats=True),
    Option("file", SWEEP_EXTEND, "A file with one bash command on each line; - is standard input.", "FILE", short="-f"),
    Option("table", SWEEP_EXTEND, "A CSV or TSV file with a row for each task, and a column for each {NAME}.", "FILE"),
    Option("format", SWEEP_EXTEND, "How to read --file: lines (the default) or pylauncher.", "FORMAT",
           parsers.one_of("lines", "pylauncher")),
),
COMMON_HEADING: (
    Option("on", NEW_JOB, "The target to run on. The default is local, which is this machine.", "TARGET"),
    Option("gpus", ALWAYS, "The job's GPUs on each node, such as 4 or h100:2; 0 for none. The default is one, or for a "
           "sweep without a scheduler, all.", "[TYPE:]N", parsers.gpus, "-g"),
    Option("time", ALWAYS, "The job's time limit, such as 3h30m.", "DURATION", parsers.time_limit, "-t"),
    Option("name", NEW_JOB, "The job's name. The default is that of the script.", "NAME", parsers.job_name),
    Option("python-env", NEW_JOB, "Install this requirements.txt, pyproject.toml or environment.yml on the target, "
           "once, and run in it.", "FILE"),
    Option("env", ALWAYS, "Set an environment variable. It is stored with the job.", "NAME=VALUE", parsers.assignment,
           "-e", repeats=True),
    Option("keep", NEW_JOB, "Download these files into gpuhop-out/JOB when the job ends.", "GLOB", parsers.pattern,
           repeats=True),
    Option("detach", ALWAYS, "Start the job and return, without following it.", short="-d"),
    Option("dry-run", NEW_JOB, "Show what would run, and start nothing."),
),
"Hyperparameter search": (
    Option("samples", SWEEP_EXTEND, "Draw this many values of each -p NAME=uniform(A,B), loguniform(A,B), randint(A,B) "
           "or choice(A,B,...).", "N", parsers.positive),
    Option("minimize", SWEEP, "Judge tasks by this metric; lower is better.", "NAME", parsers.metric_name),
    Option("maximize", SWEEP, "Judge tasks by this metric; higher is better.", "NAME", parsers.metric_name),
    Option("prune", SWEEP, "Stop all but the best 1/FACTOR of the tasks after FIRST reports of that metric, and again "
           "after FACTOR times as many. The defaults are 1 and 3; none turns it off.",
           "asha[:FIRST[:FACTOR]]", parsers.pruner),
    Option("sampler", SWEEP, "random (the default), or tpe, which proposes samples from the results so far.", "SAMPLER",
           parsers.one_of("random", "tpe")),
    Option("sample-seed", SWEEP, "Draw the samples from this seed, to get the same ones again.", "N",
           parsers.whole_number),
    Option("pattern", SWEEP, "Also read each named group of this regular expression as a metric.", "REGEX",
           parsers.metric_pattern, repeats=True),
    Option("wandb", SWEEP, "Run this W&B sweep file, with no account or network.", "FILE"),
),
"Filling GPUs": (
    Option("per-gpu", SWEEP_ARRAY_RESUME, "Tasks at once on each GPU; auto measures how many is best.", "N|auto",
           parsers.tasks_per_gpu_or_auto),
    Option("mps", ALWAYS, "Let the processes on a GPU compute at the same time, through NVIDIA's MPS."),
    Option("warm", SWEEP_RESUME, "Import PyTorch and the like once on each node, and fork each Python task."),
    Option("preload", SWEEP_RESUME, "With --warm, also import this module ahead.", "MODULE", parsers.module,
           repeats=True),
    Option("gpus-per-task", SWEEP_ARRAY_RESUME, "GPUs for each task. The default is one.", "K", parsers.positive),
    Option("slots", SWEEP_ARRAY_RESUME, "Tasks at once, without GPUs.", "N", parsers.positive),
    Option("share", ALWAYS, "Take GPUs even if they are busy."),
    Option("no-bind", ALWAYS, "Do not bind tasks to the cores nearest their GPU."),
),
"Packages, code and data": (
    Option("pip", NEW_JOB, "A package to install on the target, alone or beside --python-env.", "PACKAGE",
           repeats=True),
    Option("setup", NEW_JOB, "Bash to run on each node first, such as 'conda activate train'. Tasks inherit what it "
           "exports.", "CMD", repeats=True),
    Option("image", NEW_JOB, "A container image: a file on the target, or a name in a registry.", "IMAGE"),
    Option("mount", NEW_JOB, "A folder of the target to mount in the container.", "SRC[:DST[:ro]]", parsers.mount,
           repeats=True, needs=Can.MOUNTS),
    Option("data", NEW_JOB, "An input that is on the target already. It is checked, and not uploaded.", "PATH",
           repeats=True),
    Option("secret", NEW_JOB, "Pass on a variable of yours, such as a token, and keep it out of the job's records.",
           "NAME", parsers.variable_name, repeats=True),
    Option("workdir", NEW_JOB, "The folder that tasks start in. The default is the current one.", "DIR"),
    Option("snapshot", NEW_JOB, "On this machine too, run a copy of the project, which later edits do not change."),
    Option("in-place", NEW_JOB, "Upload nothing, and run in --workdir on the target."),
    Option("task-dirs", SWEEP, "Give each task its own copy of the project."),
),
"Slurm and other schedulers": (
    Option("nodes", ALWAYS, "Nodes. A run starts once on each; a sweep fills them all.", "N", parsers.positive,
           needs=Can.NODES),
    Option("cpus", ALWAYS, "CPUs on each node.", "N", parsers.positive, needs=Can.RESOURCES),
    Option("mem", ALWAYS, "Memory on each node, such as 32G.", "SIZE", parsers.size, needs=Can.RESOURCES),
    Option("partition", ALWAYS, "The Slurm partition.", "NAME", parsers.word, needs=Can.PARTITIONS),
    Option("account", ALWAYS, "The Slurm account.", "NAME", parsers.word, needs=Can.PARTITIONS),
    Option("qos", ALWAYS, "The Slurm QOS.", "NAME", parsers.word, needs=Can.PARTITIONS),
    Option("sbatch", ALWAYS, "Any other flag for sbatch, as in --sbatch=--constraint=h100.", "ARG", repeats=True,
           needs=Can.SBATCH),
    Option("jobs", SWEEP_ARRAY, "Spread the sweep over N separately queued jobs.", "N", parsers.positive,
           needs=Can.SHARDS),
    Option("ranks-per-gpu", RUN_RESUME, "Start the command as srun ranks, N on each GPU.", "N", parsers.tasks_per_gpu,
           needs=Can.RANKS),
    Option("node-pool", ALWAYS, "A Run:ai or KAI node pool. Several are tried in order.", "NAME", parsers.word,
           repeats=True, needs=Can.NODE_POOLS),
    Option("patch", ALWAYS, "A patch for the Kubernetes Job, in JSON or YAML.", "TEXT", repeats=True, needs=Can.PATCH),
),
"Time limits and failures": (
    Option("requeue", UNATTENDED_RESUME, "Queue the job again after its time limit or a preemption.",
           needs=Can.REQUEUE),
    Option("max-requeues", UNATTENDED_RESUME, "The most times to requeue. The default is 10.", "N",
           parsers.whole_number, needs=Can.REQUEUE),
    Option("grace", ALWAYS, "The time that a stopped task has to save, before it is killed. The default is 10s, or 60s "
           "on Slurm and with --requeue.", "DURATION", parsers.pause),
    Option("save-signal", UNATTENDED_RESUME, "The signal for a time limit or a preemption. The default is TERM.",
           "SIGNAL", parsers.signal_name),
    Option("retries", SWEEP_ARRAY_RESUME, "Run a failed task up to N more times.", "N", parsers.whole_number),
    Option("task-time", SWEEP_ARRAY_RESUME, "Each task's time limit.", "DURATION", parsers.time_limit),
    Option("task-idle", UNATTENDED_RESUME, "Fail a task that has printed and written nothing for this long; "
           "0 for never.", "DURATION", parsers.duration),
    Option("stop-on-nan", UNATTENDED_RESUME, "Fail a task whose loss is NaN or infinite."),
),
"Chains and notifications": (
    Option("after", UNATTENDED, "Start only when this job has succeeded.", "JOB", repeats=True),
    Option("from", NEW_JOB, "Start from a copy of this job's outputs.", "JOB"),
    Option("unfinished", SWEEP_ARRAY, "With --from, run just the tasks that did not succeed there."),
    Option("notify", UNATTENDED_RESUME, "Send one message when the job ends, to mailto:ADDRESS or to a webhook's URL.",
           "ADDRESS", parsers.notify_address),
    Option("on-end", UNATTENDED_RESUME, "Bash to run on the target when the job ends, with $GPUHOP_STATE.", "CMD"),
),
"Saving money and GPU time": (
    Option("max-cost", ALWAYS, "The most that the whole job may cost. The default is what -t costs, or else 10.",
           "USD", parsers.dollars, needs=Can.PAID),
    Option("idle-stop", ALWAYS, "Stop the job when its GPUs and its output are both idle this long; 0 for never. "
           "The default is 30m where GPUs are paid for.", "DURATION", parsers.duration),
    Option("prepare", NEW_JOB, "Bash that fills the --data paths first, without GPUs.", "CMD"),
    Option("prepare-again", NEW_JOB, "Run --prepare even if its data is there."),
    Option("smoke", RUN_SWEEP, "First run a smoke test: the command, on one GPU, for this long.", "DURATION",
           parsers.time_limit),
    Option("smoke-env", RUN_SWEEP_RESUME, "Set a variable for the smoke test alone.", "NAME=VALUE", parsers.assignment,
           repeats=True),
    Option("smoke-until", RUN_SWEEP, "The smoke test passes as soon as its log matches this.", "REGEX", parsers.regex),
    Option("wait-for-stock", ALWAYS, "Keep trying this long when the GPU is sold out.", "DURATION", parsers.duration,
           needs=Can.STOCK),
),
"Checks, debugging and profiling": (
    Option("allow", ALWAYS, "Go ahead in spite of a check's findings of this code.", "CODE", parsers.one_of(*CODES),
           repeats=True),
    Option("no-check", ALWAYS, "Skip the checks of data, code and environment."),
    Option("debug", ALWAYS, "Turn on the logs of cudnn, nccl or cuda, into $GPUHOP_OUT.", "LIBRARIES",
           parsers.some_of("cudnn", "nccl", "cuda")),
    Option("profile", RUN_SWEEP_RESUME, "Record a PyTorch trace of a few steps, into $GPUHOP_OUT/traces."),
    Option("profile-window", RUN_SWEEP_RESUME, "What to record: steps, as 100..104, or time, as 30s..35s. "
           "The default is 5..9.", "FROM..TO", parsers.window),
    Option("profile-stacks", RUN_SWEEP_RESUME, "Record Python's calls too, which slows the recorded steps."),
),
"Notebooks and ports": (
    Option("jupyter", SHELL, "Start JupyterLab in the job, and print its URL."),
    Option("tensorboard", RUN_SHELL, "Start TensorBoard on this folder of the job, and print its URL.", "DIR"),
    Option("port", RUN_SHELL, "Forward this port of the job to this machine.", "[LOCAL:]PORT", parsers.port,
           repeats=True),
    Option("ssh", SHELL, "Make a host name by which ssh, rsync and VS Code reach the job."),
),
OTHER_HEADING: (
    Option("yes", ALWAYS, "Answer yes to every question.", short="-y"),
    Option("json", ALWAYS, "Print one JSON value; the job's output stays in its logs."),
),
}
# fmt: on
OPTIONS = {option.name: option for group in OPTION_GROUPS.values() for option in group}

_UNITS = {"DURATION": {"h": 3600, "m": 60, "s": 1}, "SIZE": {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}}
_GPU_OPTIONS = ("per-gpu", "gpus-per-task", "ranks-per-gpu", "mps")
# Options that become the setting of the same name, as they are.
_MERGED_SETTINGS = {"gpus", "env", "smoke-env", "setup", "allow", "notify"}
_PLAIN_SETTINGS = {name for name in OPTIONS if name.replace("-", "_") in Settings._fields} - _MERGED_SETTINGS
# These change no result, and a job that is run again to try a fix is plainer without them.
_NOT_REPEATED = {
    "debug",
    "profile",
    "profile-window",
    "profile-stacks",
    "port",
    "tensorboard",
    "prepare-again",
    "warm",
    "preload",
}
_NEEDS_OPTION = {
    "max-requeues": "requeue",
    "preload": "warm",
    "prepare-again": "prepare",
    "profile-stacks": "profile",
    "profile-window": "profile",
    "smoke-env": "smoke",
    "smoke-until": "smoke",
}


def overlay(lower: Options, upper: Options) -> dict[str, Any]:
    """Merge two layers of options.

    `upper` wins, and also displaces what cannot go with it. Variables and parameters merge by name.
    """
    displaced: set[str] = set()
    if _asks_for_no_gpus(upper):
        displaced.update(_GPU_OPTIONS, ["gpus"])
    if _gpu_options(upper):
        displaced.add("slots")
        if _asks_for_no_gpus(lower):
            displaced.add("gpus")
    if upper.get("in-place"):
        displaced.add("snapshot")
    if upper.get("snapshot"):
        displaced.add("in-place")
    if "file" in upper:
        displaced.update(["command", "param", "table", "samples", "sampler", "sample-seed", "wandb"])
    if "wandb" in upper:
        displaced.update(["file", "format"])
    if upper.keys() & {"minimize", "maximize"}:
        displaced.update(["minimize", "maximize"])
    if "command" in upper:
        displaced.update(["file", "format"])
    displaced.update(name for name, needed in _NEEDS_OPTION.items() if needed in upper and not upper[needed])
    merged = {name: value for name, value in lower.items() if name not in displaced}
    for name, value in upper.items():
        if name in ("env", "smoke-env", "param"):
            given = {pair[0] for pair in value}
            value = [pair for pair in merged.get(name, []) if pair[0] not in given] + value
        elif name in ("secret", "allow", "pip"):
            value = list(dict.fromkeys(merged.get(name, []) + value))
        merged[name] = value
    return merged


def to_settings(options: Options, base: Settings) -> Settings:
    """Return `base` with the options applied. Refuse options that contradict each other."""
    for_gpus = _gpu_options(options)
    if for_gpus and _asks_for_no_gpus(options):
        other = "--slots" if "slots" in options else "-g 0"
        raise GpuhopError(
            f"{other} runs without GPUs, so it cannot go with --{for_gpus[0]}. To share a GPU, use --per-gpu"
        )
    if _asks_for_no_gpus(options):
        base = without_gpus(base)._replace(gpus=None)
    if for_gpus:
        base = base._replace(slots=None, gpus=base.gpus or None)
    if options.keys() & {"slots", "per-gpu", "gpus-per-task"}:
        base = base._replace(tasks_per_node=None)
    changes = {name.replace("-", "_"): options[name] for name in _PLAIN_SETTINGS if name in options}
    if "per-gpu" in options:
        is_auto = options["per-gpu"] == parsers.AUTO
        changes.update(per_gpu=None if is_auto else options["per-gpu"], per_gpu_auto=is_auto)
    if "gpus" in options:
        changes["gpu_type"], changes["gpus"], changes["gpu_fraction"] = options["gpus"]
    changes.update({name[3:]: not options[name] for name in ("no-bind", "no-check") if name in options})
    if options.get("notify"):
        changes["notify"] = "mail" if options["notify"].startswith("mailto:") else "url"
    if options.get("requeue") and base.grace == Settings().grace:
        changes.setdefault("grace", _GRACE_TO_SAVE_SECONDS)
    settings = base._replace(
        mounts=options.get("mount", base.mounts),
        env={**base.env, **dict(options.get("env", []))},
        smoke_env={**base.smoke_env, **dict(options.get("smoke-env", []))},
        allow=[*base.allow, *options.get("allow", [])],
        setup=[*base.setup, *options.get("setup", [])],
        secrets=[*base.secrets, *options.get("secret", [])],
        **changes,
    )
    for name, needed in _NEEDS_OPTION.items():
        if options.get(name, False) is not False and not getattr(settings, needed):
            raise GpuhopError(f"--{name} needs --{needed}")
    if settings.minimize and settings.maximize:
        raise GpuhopError("a sweep is judged by one metric. Choose either --minimize or --maximize")
    if settings.prune and not settings.objective:
        raise GpuhopError("--prune needs a metric to judge by. Add --minimize NAME or --maximize NAME")
    for name in settings.secrets:
        if name in settings.env:
            raise GpuhopError(f"{name} is given both by -e, which stores it, and by --secret. Choose one")
    if settings.gpus and settings.gpus % (settings.gpus_per_task or 1):
        raise GpuhopError(
            f"-g {settings.gpus} is the whole job's GPUs, so it must be a multiple of "
            f"--gpus-per-task {settings.gpus_per_task}"
        )
    return settings


def to_arguments(settings: Settings, command: str, capabilities: Collection[Can]) -> list[str]:
    """Return the options of a command that would give a new job those settings."""
    values = {name: getattr(settings, name.replace("-", "_")) for name in sorted(_PLAIN_SETTINGS - _NOT_REPEATED)}
    values["per-gpu"] = per_gpu_as_typed(settings)
    values.update({"setup": settings.setup, "secret": settings.secrets, "allow": settings.allow})
    values.update({"no-bind": not settings.bind, "no-check": not settings.check})
    values["mount"] = [mount.replace("::", f":{mount.partition(':')[0]}:").rstrip(":") for mount in settings.mounts]
    for name, variables in (("env", settings.env), ("smoke-env", settings.smoke_env)):
        values[name] = [f"{variable}={value}" for variable, value in variables.items()]
    arguments = []
    if settings.gpus is not None and not settings.slots:
        arguments += ["-g", ":".join(filter(None, [settings.gpu_type, f"{settings.gpu_fraction or settings.gpus:g}"]))]
    for name, value in values.items():
        option, default = OPTIONS[name], Settings._field_defaults.get(name.replace("-", "_"))
        is_usable = command in option.commands and (option.needs is None or option.needs in capabilities)
        if is_usable and value and value != default and (name, value) != ("nodes", 1):
            for each in value if option.repeats else [value]:
                arguments += with_value(name, _as_typed(option, each)) if option.metavar else [f"--{name}"]
    return arguments


def _as_typed(option: Option, value: Any) -> str:
    """Return an option's value as text. A duration or a size gets the largest unit in which it is whole."""
    if option.metavar not in _UNITS:
        return str(value)
    units = _UNITS[option.metavar]
    unit = next((name for name, size in units.items() if value % size == 0), list(units)[-1])
    return f"{value / units[unit]:.10g}{unit}"


def per_gpu_as_typed(settings: Settings) -> int | str | None:
    return parsers.AUTO if settings.per_gpu_auto else settings.per_gpu


def with_value(name: str, value: str) -> list[str]:
    """Return an option and its value as one would type them."""
    return [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]


def without_gpus(settings: Settings) -> Settings:
    return settings._replace(
        gpus=0,
        gpu_type=None,
        gpu_fraction=None,
        per_gpu=None,
        per_gpu_auto=False,
        gpus_per_task=None,
        ranks_per_gpu=None,
        mps=False,
    )


def check_capabilities(options: Options, capabilities: Collection[Can], target: str) -> None:
    """Refuse the options that need a capability which the target lacks."""
    asked = {
        f"--{name}": OPTIONS[name].needs for name, value in options.items() if name in OPTIONS and value is not False
    }
    if options.get("nodes") == 1:
        del asked["--nodes"]
    if "gpus" in options and options["gpus"].fraction:
        asked[f"-g {options['gpus'].fraction:g}"] = Can.FRACTIONS
    if refused := {flag: need for flag, need in asked.items() if need and need not in capabilities}:
        if Can.PAID in refused.values():
            why = "charges nothing, so it "
        elif Can.RESOURCES not in capabilities:
            why = "has no scheduler, so it "
        else:
            why = ""
        raise GpuhopError(
            f"the target {target} {why}does not support {', '.join(refused)}. "
            "Choose another with --on; in gpuhop.toml, such options go under [on.TARGET]"
        )


def _asks_for_no_gpus(options: Options) -> bool:
    return "slots" in options or ("gpus" in options and options["gpus"].number == 0)


def _gpu_options(options: Options) -> list[str]:
    """Return the names of the given options that need GPUs."""
    asked = ["gpus"] if "gpus" in options and options["gpus"].number else []
    return asked + [name for name in _GPU_OPTIONS if options.get(name)]
