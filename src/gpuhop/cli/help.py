"""These classes lay out `--help`: options under headings, and without their former spellings."""

import copy
from collections.abc import Sequence
from typing import Any

import click

from ..model.options import OTHER_HEADING


class HelpOption(click.Option):
    """This option stands under a heading in --help. It also accepts its `former_names`, which --help leaves out."""

    def __init__(
        self, names: Sequence[str], heading: str | None = None, former_names: Sequence[str] = (), **attributes: Any
    ) -> None:
        super().__init__([*names, *former_names], **attributes)
        self.heading = heading
        self._former_names = former_names

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        return click.Option.get_help_record(self._without_former_names(), ctx)

    def get_error_hint(self, ctx: click.Context | None) -> str:
        return click.Option.get_error_hint(self._without_former_names(), ctx)

    def _without_former_names(self) -> click.Option:
        current = copy.copy(self)
        current.opts = [name for name in self.opts if name not in self._former_names]
        return current


class GroupedCommand(click.Command):
    """This command lists its options under their headings, in the order in which each heading first comes.

    The options that have no heading are the command's own, and come first.
    """

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Options": []}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                heading = OTHER_HEADING if "--help" in param.opts else getattr(param, "heading", None)
                groups.setdefault(heading or "Options", []).append(record)
        for heading, records in groups.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
