"""This module reads the user's config and a project's `gpuhop.toml`, and reports all their mistakes together."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..model import grid, nesting, parsers
from ..model.options import OPTIONS, Options, overlay
from ..model.spelling import suggestion
from ..model.target import Kind, Setting, Target
from ..remote.system.errors import GpuhopError
from . import paths, text_files
from .paths import PROJECT_FILE, home

_PATH_OPTIONS = ("file", "table", "wandb")
_SHELL_OPERATORS = {"&&", "||", "|", ";", ">", ">>", "<", "&", "2>&1"}

Table = dict[str, Any]


class Config(NamedTuple):
    """A `Config` is the user's config merged with the project's, with one field for each section."""

    targets: dict[str, Target]
    defaults: Options
    on: dict[str, Options]
    jobs: dict[str, Options]

    def target(self, name: str) -> Target:
        if name not in self.targets:
            known = ", ".join(self.targets)
            raise GpuhopError(f"there is no target '{name}'.{suggestion(name, self.targets)} The targets are: {known}")
        return self.targets[name]

    def resolve(self, kind: str, job: str | None, flags: Options) -> tuple[Target, Options]:
        """Return the target and the options for a job of this kind.

        A flag overrides [jobs.NAME], which overrides [on.TARGET], which overrides [defaults].
        """
        if job is not None and job not in self.jobs:
            raise GpuhopError(f"{PROJECT_FILE} has no [jobs.{job}].{suggestion(job, self.jobs)}")
        named = {} if job is None else {"name": job, **self.jobs[job]}
        if kind != "shell" and (unsupported := [name for name in named if not _applies_to(name, kind)]):
            other = OPTIONS[unsupported[0]].commands[0]
            raise GpuhopError(
                f"[jobs.{job}] sets {', '.join(unsupported)}, so it is a {other}: gpuhop {other} --job {job}"
            )
        target = self.target({**self.defaults, **named, **flags}.get("on", "local"))
        options: Options = {}
        for layer in (self.defaults, self.on.get(target.name, {}), named, flags):
            options = overlay(options, {name: value for name, value in layer.items() if _applies_to(name, kind)})
        return target, options


def _applies_to(name: str, kind: str) -> bool:
    """Tell whether the command `kind` takes this option."""
    return name == "command" or kind in OPTIONS[name].commands


def load(folder: str, kinds: Mapping[str, Kind], warn: Callable[[str], None] = lambda problem: None) -> Config:
    """Read the user's config, and that of the project around `folder`. Raise one error that lists every mistake."""
    problems: list[str] = []
    user = _File(paths.user_config(), problems, is_project=False)
    targets = {"local": Target("local", "local", {}), **user.targets(kinds)}
    targets["local"].settings.setdefault("root", home())
    defaults, on, jobs = user.options("defaults", user.section("defaults")), user.groups("on"), {}
    if project_folder := paths.project_folder(folder, warn):
        project = _File(os.path.join(project_folder, PROJECT_FILE), problems, is_project=True)
        defaults = overlay(defaults, project.options("defaults", project.section("defaults")))
        for name, options in project.groups("on").items():
            on[name] = overlay(on.get(name, {}), options)
        jobs = project.groups("jobs")
    if problems:
        heading = "the config has a mistake:" if len(problems) == 1 else f"the config has {len(problems)} mistakes:"
        raise GpuhopError("\n  ".join([heading, *problems]))
    # A project is shared with people who have other targets, so an unknown one is no mistake in itself.
    for name in on.keys() - targets.keys():
        if hint := suggestion(name, targets):
            warn(f"[on.{name}] names no target of yours.{hint}")
    return Config(targets, defaults, on, jobs)


def parse_target(name: str, table: Table, kinds: Mapping[str, Kind], report: Callable[[str], None]) -> Target:
    """Parse a target's section, and pass each mistake in it to `report`."""
    typed = table.get("kind", "local" if name == "local" else None)
    kind = kinds.get(typed) if isinstance(typed, str) else None
    if kind is None:
        problem = "is missing." if typed is None else f"cannot be '{typed}'.{suggestion(str(typed), kinds)}"
        report(f"kind {problem} The kinds are: {', '.join(kinds)}")
    elif kind.is_local != (name == "local"):
        report("only the target named local is of kind local")
    else:
        for key in kind.required:
            if key not in table:
                report(f"{key} is missing")
    of_any_kind = {setting.name: setting for each in kinds.values() for setting in each.settings}
    own = {setting.name: setting for setting in kind.settings} if kind else of_any_kind
    settings = {}
    for key, value in table.items():
        if key in own:
            try:
                settings[key] = _parse_value(_as_text(own[key], value), own[key].parse, own[key].repeats)
            except ValueError as error:
                report(f"{key}: {error}")
        elif key in of_any_kind:
            report(f"{key} is not a setting of a target of kind {typed}")
        elif key != "kind":
            report(f"unknown key '{key}'.{suggestion(key, [*of_any_kind, 'kind'])}")
    return Target(name, str(typed), settings)


def _as_text(setting: Setting, value: Any) -> Any:
    """Convert a setting that may be written as a table, or as true or false, to the text that its parser takes."""
    if setting.name == "patch" and isinstance(value, dict):
        import json

        return json.dumps(value, default=str)
    if setting.name in ("node_selector", "gpu_prices") and isinstance(value, dict):
        return [f"{name}={_scalar(each)}" for name, each in value.items()]
    return _scalar(value) if setting.parse is parsers.boolean else value


class _File:
    """A `_File` parses one config file, and appends its mistakes to `problems` instead of raising them."""

    def __init__(self, path: str, problems: list[str], is_project: bool) -> None:
        self._path = path
        self._problems = problems
        self._is_project = is_project
        self._document = self._read() if os.path.exists(path) else {}
        sections = ("defaults", "on", "jobs" if is_project else "targets")
        for key in self._document:
            if key == "targets" and is_project:
                self._report(key, f"a project cannot define targets. They belong in {paths.user_config()}")
            elif key == "jobs" and not is_project:
                self._report(key, f"named jobs belong in a project's {PROJECT_FILE}")
            elif key in OPTIONS and not isinstance(self._document[key], dict):
                self._problems.append(f"{path}: '{key}' must stand under a section, such as [defaults]")
                self._document[key] = {}
            elif key not in sections:
                self._problems.append(f"{path}: unknown section '{key}'.{suggestion(key, sections)}")

    def section(self, name: str) -> Table:
        return self._table(name, self._document.get(name, {}))

    def groups(self, name: str) -> dict[str, Options]:
        """Return the options of each section [name.KEY], by KEY."""
        tables = self.section(name).items()
        return {key: self.options(f"{name}.{key}", self._table(f"{name}.{key}", table)) for key, table in tables}

    def targets(self, kinds: Mapping[str, Kind]) -> dict[str, Target]:
        return {name: self._target(name, table, kinds) for name, table in self.section("targets").items()}

    def options(self, section: str, table: Table) -> Options:
        """Parse the options of one section, and leave out those with a mistake."""
        known = [*OPTIONS, "command"] if section.startswith("jobs.") else list(OPTIONS)
        options = {}
        for key, value in table.items():
            try:
                if key not in known:
                    hint = " It belongs under [jobs.NAME]." if key == "command" else suggestion(key, known)
                    self._report(section, f"unknown key '{key}'.{hint}")
                elif key == "yes" and self._is_project:
                    raise ValueError("a project cannot set `yes`. Pass -y")
                elif key == "on" and section.startswith("on."):
                    raise ValueError("this section already names the target")
                else:
                    options[key] = self._option(key, value)
            except ValueError as error:
                self._report(section, f"{key}: {error}")
        return options

    def _target(self, name: str, table: object, kinds: Mapping[str, Kind]) -> Target:
        section = f"targets.{name}"
        return parse_target(name, self._table(section, table), kinds, lambda problem: self._report(section, problem))

    def _option(self, key: str, value: Any) -> Any:
        """Parse one option. A relative `file`, `table`, `wandb` or `workdir` is taken from the config file's folder."""
        if key == "command":
            return _parse_command(value)
        parsed = parse_option(key, value)
        if key in _PATH_OPTIONS and parsed != "-":
            return os.path.join(os.path.dirname(self._path), os.path.expanduser(parsed))
        if key == "workdir" and not parsed.startswith(("/", "~", "$")):
            return os.path.relpath(os.path.join(os.path.dirname(self._path), parsed))
        return parsed

    def _read(self) -> Table:
        try:
            return nesting.parse_toml(text_files.decode(b"".join(text_files.clean_chunks(self._path))))
        except (GpuhopError, ValueError) as error:
            self._problems.append(f"{self._path}: {error}")
            return {}

    def _table(self, section: str, value: object) -> Table:
        if isinstance(value, dict):
            return value
        self._report(section, "this must be a section, not a value")
        return {}

    def _report(self, section: str, problem: str) -> None:
        self._problems.append(f"{self._path}: [{section}] {problem}")


def parse_option(key: str, value: Any) -> Any:
    """Parse an option's value that need not be text, as in a config file or a keyword, or raise ValueError."""
    option = OPTIONS[key]
    if option.metavar is None:
        if not isinstance(value, bool):
            raise ValueError("it must be true or false, without quotes")
        return value
    if key in ("env", "smoke-env") and isinstance(value, dict):
        value = [f"{name}={_scalar(each)}" for name, each in value.items()]
    if key == "param" and isinstance(value, dict):
        return [_parse_axis(name, each) for name, each in value.items()]
    return _parse_value(value, option.parse, option.repeats)


def _scalar(value: object) -> str:
    """Return a single value as the text that would be typed for it, or raise ValueError."""
    if isinstance(value, list | dict):
        raise ValueError("it takes one value, not a list or a table")
    if "\0" in str(value):
        raise ValueError("it holds a NUL byte")
    return str(value).lower() if isinstance(value, bool) else text_files.to_native(str(value))


def _parse_value(value: object, parse: Callable[[str], Any], repeats: bool) -> Any:
    values = value if repeats and isinstance(value, list) else [value]
    if any(isinstance(each, bool) for each in values):
        raise ValueError("it takes a value, not true or false")
    parsed = [parse(_scalar(each)) for each in values]
    return parsed if repeats else parsed[0]


def _parse_axis(name: str, values: object) -> grid.Axis:
    if not isinstance(values, list):
        return grid.parse_axis(f"{name}={_scalar(values)}")
    if not values:
        raise ValueError(f"{name} has no values")
    return grid.Axis(name, [_scalar(value) for value in values])


def _parse_command(value: object) -> list[str]:
    import shlex

    argv = [_scalar(word) for word in value] if isinstance(value, list) else shlex.split(_scalar(value))
    if not argv:
        raise ValueError("it is empty")
    if isinstance(value, str) and _SHELL_OPERATORS.intersection(argv):
        raise ValueError('no shell reads it. For one, write ["bash", "-c", "..."]')
    return argv
