"""This script writes the reference pages that come from the code. `make docs` runs it."""

from collections.abc import Iterator
from pathlib import Path

import click

from gpuhop.backends.kinds import KINDS, setting_groups
from gpuhop.cli.group import gpuhop

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- `make docs` writes this page from the code. -->"


def commands_page() -> str:
    """Return the page that has the help of every command."""
    root = click.Context(gpuhop, info_name="gpuhop", terminal_width=120, max_content_width=120)
    sections = [f"## {each.command_path}\n\n```text\n{each.get_help()}\n```\n" for each in _subcommands(root)]
    return "\n".join([f"{NOTICE}\n\n# Commands\n", *sections])


def settings_page() -> str:
    """Return the page that lists every setting of a target."""
    lines = [
        f"{NOTICE}\n\n# Target settings\n",
        "Each is a key under `[targets.NAME]` in your [config](config.md), and a flag of `gpuhop target add`.\n",
        "| Setting | Kinds | Meaning |",
        "| --- | --- | --- |",
    ]
    for setting in (each for group in setting_groups().values() for each in group):
        kinds = ", ".join(name for name, kind in KINDS.items() if setting in kind.settings)
        remark = " It may be a list." if setting.repeats else ""
        lines.append(f"| `{setting.name}` | {kinds} | {setting.help}{remark} |")
    return "\n".join(lines) + "\n"


def pages() -> dict[Path, str]:
    """Return the text of each generated page, by its path."""
    return {REFERENCE / "commands.md": commands_page(), REFERENCE / "settings.md": settings_page()}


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


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
