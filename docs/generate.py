"""This script writes the reference pages that come from the code. `make docs` runs it."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import click

import gpuhop
from gpuhop.backends.kinds import KINDS, setting_groups
from gpuhop.cli.group import gpuhop as top_command
from gpuhop.model.options import OPTION_GROUPS, Option

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- `make docs` writes this page from the code. -->"

_API_ORDER = ["run", "sweep", "sbatch", "map", "Executor", "get", "jobs", "Job", "Status", "Report", "Diagnosis"]


def commands_page() -> str:
    """Return the page that has the help of every command, without the options that other pages list."""
    root = click.Context(top_command, info_name="gpuhop", terminal_width=120, max_content_width=120)
    listed_elsewhere = {
        "[job options](options.md)": OPTION_GROUPS,
        "[target settings](settings.md)": setting_groups(),
    }
    lines = [f"{NOTICE}\n\n# Commands\n"]
    for context in _subcommands(root):
        text, remark = context.get_help(), ""
        for link, headings in listed_elsewhere.items():
            first = re.search(rf"\n\n({'|'.join(map(re.escape, headings))}):\n", text)
            if first:
                text, remark = text[: first.start()], f"\nIt also takes {link}.\n"
        lines.append(f"## {context.command_path}\n\n```text\n{text}\n```\n{remark}")
    return "\n".join(lines)


def options_page() -> str:
    """Return the page that lists every option of the commands that start a job."""
    lines = [
        f"{NOTICE}\n\n# Job options\n",
        "The long names are also keys of [`gpuhop.toml`](config.md) and [keywords](python.md) in Python; those pages",
        "have the few exceptions.",
        "`extend` also takes the options of `resume`, and `timeit` most of those of `run`. `--job NAME` takes",
        "the options of a named job in `gpuhop.toml`. Not every target [supports](../targets/README.md) every option.",
    ]
    for heading, options in OPTION_GROUPS.items():
        lines += _table(heading, ["Option", "Meaning", "Commands"], [_option_row(option) for option in options])
    return "\n".join(lines) + "\n"


def settings_page() -> str:
    """Return the page that lists every setting of a target."""
    lines = [
        f"{NOTICE}\n\n# Target settings\n",
        "Each is a key under `[targets.NAME]` in your [config](config.md) and, with `-` for `_`, a flag of",
        "`gpuhop target add`.",
    ]
    for heading, settings in setting_groups().items():
        rows = []
        for setting in settings:
            meaning = [_with_code(setting.help)]
            if setting.repeats:
                meaning.append("It may be a list.")
            if setting.flag:
                meaning.append(f"Its flag is `{setting.flag}`.")
            kinds = [name for name, kind in KINDS.items() if setting in kind.settings]
            rows.append([f"`{setting.name}`", " ".join(meaning), ", ".join(kinds)])
        lines += _table(heading, ["Setting", "Meaning", "Kinds"], rows)
    return "\n".join(lines) + "\n"


def api_page() -> str:
    """Return the page that has the signature and the docstring of every public name."""
    sections = [f"{NOTICE}\n\n# Python API\n\n`**options` are the [command's options, as keywords](python.md).\n"]
    for name in dict.fromkeys([*_API_ORDER, *gpuhop.__all__]):
        thing = getattr(gpuhop, name)
        sections.append(f"## gpuhop.{name}\n")
        if inspect.isfunction(thing) or thing is gpuhop.Executor:
            sections.append(f"```python\n{name}{_signature(thing)}\n```\n")
        sections.append(f"{inspect.getdoc(thing)}\n")
        if dataclasses.is_dataclass(thing):
            fields = [f"`{field.name}`" for field in dataclasses.fields(thing) if not field.name.startswith("_")]
            sections.append(f"Its fields are {', '.join(fields)}.\n")
        for method, function in vars(thing).items():
            if inspect.isfunction(function) and not method.startswith("_"):
                signature = f"```python\n{method}{_signature(function)}\n```"
                sections.append(f"### {name}.{method}\n\n{signature}\n\n{inspect.getdoc(function)}\n")
    return "\n".join(sections)


def pages() -> dict[Path, str]:
    """Return the text of each generated page, by its path."""
    texts = {"api": api_page(), "commands": commands_page(), "options": options_page(), "settings": settings_page()}
    return {REFERENCE / f"{name}.md": text for name, text in texts.items()}


def _subcommands(parent: click.Context) -> Iterator[click.Context]:
    group = parent.command
    if not isinstance(group, click.Group):
        return
    for name in group.list_commands(parent):
        command = group.get_command(parent, name)
        if command and not command.hidden:
            context = click.Context(command, parent, info_name=name)
            yield context
            yield from _subcommands(context)


def _option_row(option: Option) -> list[str]:
    short = f"`{option.short}`, " if option.short else ""
    value = f" {option.metavar}" if option.metavar else ""
    remark = " Repeatable." if option.repeats else ""
    return [f"{short}`--{option.name}{value}`", _with_code(option.help) + remark, ", ".join(option.commands)]


def _table(heading: str, columns: list[str], rows: list[list[str]]) -> list[str]:
    cells = ([cell.replace("|", "\\|") for cell in row] for row in [columns, ["---"] * len(columns), *rows])
    return [f"\n## {heading}\n", *(f"| {' | '.join(row)} |" for row in cells)]


def _with_code(text: str) -> str:
    """Return a line of help with its flags and variables marked as code."""
    return re.sub(r"`[^`]*`|(?<![\w-])(--?[a-z][\w=-]*|\$\w+)", lambda found: f"`{found[0].strip('`')}`", text)


def _signature(function: object) -> str:
    """Return a signature without `self` and without annotations, which name private types."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain))


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
