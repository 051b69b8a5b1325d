"""`read` turns a W&B sweep file into the options and the tasks of a sweep. Flags override what the file says."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import yaml

from ....config import text_files
from ....model import grid, nesting, parsers
from ....model.options import Options, overlay
from ....model.spelling import suggestion
from ....remote.jobdir import placeholders, wandb_command
from ....remote.system.errors import GpuhopError
from ....remote.system.files import Json
from .. import samples, sources
from . import parameters

_LABELS = ("name", "description", "project", "entity", "apiVersion", "kind")
_KEYS = ("method", "parameters", "program", "command", "metric", "early_terminate", "run_cap", "controller", *_LABELS)
_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_OUT = f"{{{placeholders.OUT}}}"
_VARIABLES = {
    "WANDB_MODE": "offline",
    "WANDB_DIR": _OUT,
    "WANDB_SWEEP_PARAM_PATH": f"{_OUT}/{wandb_command.CONFIG_FILE}",
}


class WandbSweep(NamedTuple):
    """This is what a sweep file amounts to."""

    options: Options
    source: sources.Source
    rungs: list[int]  # Those of Hyperband, where `max_iter` sets them.


class _Loader(yaml.SafeLoader):
    """This loader reads 1e-4 as a number, as W&B's service does, and a date as text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read(options: Options, warn: Callable[[str], None]) -> WandbSweep:
    path = options["wandb"]
    if other := [name for name in ("file", "table") if name in options]:
        raise GpuhopError(f"--wandb takes its parameters from the sweep file, so it cannot go with --{other[0]}")
    try:
        document = yaml.load(text_files.read(path), _Loader)
        nesting.check(document)
        return _convert(_section(document, "the file", _KEYS), options, warn)
    except (yaml.YAMLError, RecursionError) as error:
        raise GpuhopError(f"{text_files.label(path)} is not valid YAML: {' '.join(str(error).split())}") from None
    except ValueError as error:
        raise GpuhopError(f"{text_files.label(path)}: {error}") from None


def _convert(document: Json, flags: Options, warn: Callable[[str], None]) -> WandbSweep:
    method = document.get("method")
    if method not in ("grid", "random", "bayes"):
        problem = "is missing" if method is None else f"{method} is not supported"
        raise ValueError(f"`method` {problem}. It may be grid, random or bayes")
    if document.get("controller") not in (None, {"type": "local"}, {"type": "cloud"}):
        raise ValueError("`controller` is not supported")
    if method != "grid" and "sampler" in flags:
        method = "bayes" if flags["sampler"] == "tpe" else "random"
    found = list(parameters.read(document.get("parameters"), method, warn))
    own: dict[str, Any] = {"env": list(_VARIABLES.items()), **_objective(document)}
    own["env"] += [(f"WANDB_{key.upper()}", str(document[key])) for key in ("project", "entity") if document.get(key)]
    if document.get("name"):
        own["name"] = sources.stem(re.sub(r"[\s/]+", "-", str(document["name"])) + ".yaml")
    rungs: list[int] = []
    if "early_terminate" in document and "prune" not in flags:
        own["prune"], rungs = _hyperband(document["early_terminate"])
        warn("Hyperband runs as --prune asha, at the same rungs")
    if method == "bayes" and "sampler" not in flags and any(each.distribution for each in found):
        own["sampler"] = "tpe"
        warn("`method: bayes` becomes Optuna's TPE, in place of W&B's Gaussian process")
    options = overlay(own, flags)
    if own.keys() & {"prune", "sampler"} and not options.keys() & {"minimize", "maximize"}:
        raise ValueError("`metric` is missing, and this search needs one to judge by")
    run_cap = _whole_number(document, "run_cap") if "run_cap" in document else None
    argv = _command(options.get("command") or document.get("command") or _DEFAULT_COMMAND, document.get("program"))
    return WandbSweep(options, _source(argv, found, run_cap, options, warn), rungs)


def _source(
    argv: list[str],
    found: list[parameters.Parameter],
    run_cap: int | None,
    options: Options,
    warn: Callable[[str], None],
) -> sources.Source:
    """Return the tasks. A parameter that is given with -p joins those of the file, or takes the place of one."""
    typed, typed_space = samples.split(options.get("param", []), "samples" in options or bool(run_cap), warn)
    given = [*typed_space, *(axis.name for axis in typed)]
    kept = [each for each in found if each.name not in given]
    axes = [grid.Axis(each.name, each.axis) for each in kept if each.axis]
    space = {each.name: each.distribution for each in kept if each.distribution} | typed_space
    if space and "samples" not in options:
        if run_cap is None:
            raise ValueError("this search would never end. Add `run_cap` to the file, or give --samples N")
        options = {**options, "samples": run_cap}
    paths = {each.name: each.path for each in found}
    if len(paths) < len(found):
        raise ValueError("two parameters have the same name, one of them in a group")
    paths.update({name: [name] for name in given if name not in paths})
    # Each reaches the task through its file for `wandb.config`, whether or not the command has it.
    uses = {name: f"{{{placeholders.PARAMETER}{name}}}" for name in paths}
    source = sources.from_command(argv, [*axes, *typed], samples.new_search(space, options), None, uses, warn)
    description = {"paths": paths, "values": {each.name: each.values for each in found if each.values}}
    total = min(source.total, run_cap) if run_cap and not space else source.total
    return source._replace(tasks={**source.tasks, "wandb": description}, total=total)


def _section(value: object, name: str, keys: Collection[str]) -> Json:
    """Return a mapping of the file without its empty keys, and refuse by name a key that is not supported."""
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a mapping, with keys such as {', '.join(list(keys)[:2])}")
    section = {str(key): each for key, each in value.items() if each is not None}
    if other := [key for key in section if key not in keys]:
        raise ValueError(f"`{other[0]}` in {name} is not supported.{suggestion(other[0], keys)}")
    return section


def _whole_number(section: Json, key: str, least: int = 1) -> int:
    value = section[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 != 0 or value < least:
        raise ValueError(f"`{key}` must be a whole number, {least} or more")
    return int(value)


def _objective(document: Json) -> dict[str, str]:
    if "metric" not in document:
        return {}
    metric = _section(document["metric"], "`metric`", ("name", "goal"))
    goal = metric.get("goal", "minimize")
    if "name" not in metric or goal not in ("minimize", "maximize"):
        raise ValueError("`metric` needs a `name`, and its `goal` must be minimize or maximize")
    return {goal: text_files.to_native(str(metric["name"]))}


def _hyperband(value: object) -> tuple[str, list[int]]:
    """Return the value of --prune, and the rungs if they are no endless series."""
    keys = ("type", "min_iter", "max_iter", "s", "eta", "strict")
    section = {"eta": 3, **_section(value, "`early_terminate`", keys)}
    if section.get("type") != "hyperband":
        raise ValueError("the `type` of `early_terminate` must be hyperband")
    if section.get("strict", True) is not True:
        raise ValueError("`strict: false` is not supported: a task is judged by its value at the rung, not by its best")
    factor = _whole_number(section, "eta", least=2)
    if "max_iter" in section and "s" in section and "min_iter" not in section:
        rungs: list[int] = []
        rung = _whole_number(section, "max_iter")
        while len(rungs) < _whole_number(section, "s") and (rung := rung // factor):
            rungs.insert(0, rung)
        if not rungs:
            raise ValueError("`max_iter` must be at least `eta`")
        return parsers.pruner(f"asha:{rungs[0]}:{factor}"), rungs
    if "min_iter" not in section or "max_iter" in section:
        raise ValueError("`early_terminate` needs either `min_iter`, or `max_iter` and `s`")
    return parsers.pruner(f"asha:{_whole_number(section, 'min_iter')}:{factor}"), []


def _command(words: object, program: object) -> list[str]:
    """Return the command with the macros that are the same for every task replaced."""
    if not isinstance(words, list) or any(isinstance(word, list | dict) for word in words):
        raise ValueError("`command` must be a list of words")
    fixed = {
        "${env}": "/usr/bin/env",
        "${interpreter}": "python",
        "${program}": str(program),
        "${args_json_file}": f"{_OUT}/{wandb_command.JSON_FILE}",
    }
    if "${program}" in words and not program:
        raise ValueError("`program` is missing. Add it, or give the command after --")
    for word in map(str, words):
        if re.fullmatch(r"\$\{\w+\}", word) and word not in (*fixed, *wandb_command.MACROS):
            raise ValueError(f"the macro {word} is not supported.{suggestion(word, [*fixed, *wandb_command.MACROS])}")
    argv = [text_files.to_native(fixed.get(str(word), str(word))) for word in words]
    # Without it the command does the same, and --warm and the checks can tell which script it runs.
    is_env_needless = words[0] == "${env}" and len(argv) > 1 and not re.match(r"-|.*[=$]", argv[1])
    return argv[1:] if is_env_needless else argv
