"""This module reads the script that `gpuhop sbatch` is given."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ....config import text_files
from ....model.options import Options
from ....remote.batch_script import directives, options, request, values
from ....remote.batch_script.directives import Directives
from ....remote.jobdir.batch_script import INDEX
from ....remote.system.errors import GpuhopError
from ...plan import Warn
from .. import sources

# These only shape what `sbatch` itself prints, or whether it waits.
_OF_THE_COMMAND = ("parsable", "quiet", "verbose", "wait", "ignore-pbs")
_REFUSED = {
    "test-only": "Use --dry-run",
    "export-file": "Use -e and --secret",
    **dict.fromkeys(("wrap", "help", "usage", "version"), "Remove it"),
}


class Script(NamedTuple):
    """A script is a file's text and its directives, with those of --sbatch on top."""

    path: str  # As typed.
    text: bytes
    arguments: list[str]
    directives: Directives

    @property
    def kind(self) -> str:
        return "sweep" if self.array else "run"

    @property
    def array(self) -> values.Array | None:
        return request.value(self.directives, "array", values.array)

    @property
    def file_name(self) -> str:
        return "sbatch" if self.path == "-" else os.path.basename(self.path)

    def source(self) -> sources.Source:
        """Return the job's tasks: one, or one for each element of the array."""
        tasks = {"argv": [self.path, *self.arguments], "is_literal": True}
        indices = self.array.indices if self.array else []
        if indices:
            is_range = len(indices) == indices[-1] - indices[0] + 1
            axis = [[indices[0], indices[-1], 0]] if is_range else list(map(str, indices))
            tasks["axes"] = [{"name": INDEX, "values": axis}]
        return sources.Source(tasks, len(indices) or 1, None, sources.stem(self.file_name), script=self.text)


def read(flags: Options, warn: Warn) -> Script:
    """Read the script that is the first word of the command. Refuse what `sbatch` would, and what gpuhop cannot do."""
    path, *arguments = flags["command"]
    text, name = b"".join(text_files.clean_chunks(path)), text_files.label(path)
    if not text.strip():
        raise GpuhopError(f"{name} is empty")
    if not directives.interpreter(text):
        raise GpuhopError(f"{name} is not a batch script: its first line must name an interpreter, as #!/bin/bash does")
    typed = typed_directives(flags.get("sbatch", []))
    try:
        header = directives.read(os.fsdecode(text))
        script = Script(path, text, arguments, checked(directives.override(header.directives, typed)))
    except GpuhopError as error:
        raise GpuhopError(f"{name}: {error}") from None
    if header.unread_lines:
        lines = ", ".join(map(str, header.unread_lines[:10]))
        rule = "only #SBATCH at the start of a line, and before the first command, is read"
        warn(f"{name}: {rule}. Not read: line {lines}")
    return script


def typed_directives(arguments: Sequence[str]) -> Directives:
    return dict(options.parse_typed(arguments))


def checked(given: Directives) -> Directives:
    """Return the directives that bear on the job, and refuse one whose value is not valid."""
    for name in given.keys() & _REFUSED.keys():
        raise GpuhopError(f"--{name} cannot be used here. {_REFUSED[name]}")
    for name, value in given.items():
        if value is None and options.SBATCH.value_of(name) == "=":
            raise GpuhopError(f"--{name} needs a value")
    # An empty value is the way to take a directive back.
    kept = {name: value for name, value in given.items() if value != "" and name not in _OF_THE_COMMAND}
    request.of(kept)
    request.value(kept, "array", values.array)
    request.value(kept, "signal", values.warning_signal)
    if not (kept.get("open-mode") or "a").lower().startswith(("a", "t")):
        raise GpuhopError(f"--open-mode={kept['open-mode']} is not valid: it takes append or truncate")
    return kept
