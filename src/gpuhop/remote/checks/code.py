"""These checks find syntax errors, Windows line endings, tokens and fixed GPUs in scripts."""

import os
import re
import shlex
import struct
import sys
from typing import List, Optional

from . import tokens
from .findings import ERROR, WARNING, Finding

_LARGEST_SOURCE = 4 << 20
_SHELL_SUFFIXES = {"sh", "bash", "sbatch", "slurm", "zsh"}
_TEXT_SUFFIXES = {"py", "ipynb", "yaml", "yml", "json", "toml", "cfg", "ini", "env", "md", "txt", "", *_SHELL_SUFFIXES}
_SHEBANG = re.compile(rb"#![^\r\n]*?(\bpython[\d.]*|\b(?:ba|z|da|k)?sh)\b")
_TEMPLATE = re.compile(rb"\{%|\{\{ *\w[\w.]* *\}\}|^[ \t]*[%!]\w|^[^#'\"\n]*\$\{?\w", re.M)  # Also IPython's magics.
_FIXED_GPU = re.compile(
    rb"""^([ \t]*)(?:(?:export +)?CUDA_VISIBLE_DEVICES=|os\.environ\[['"]CUDA_VISIBLE_DEVICES['"]\] *= *)['"]?\d""",
    re.M,
)


def check_file(path: str, suffix: str) -> List[Finding]:
    """Check one file for `check PATH`, where nothing is known of what will run."""
    source = read(path) if suffix in _TEXT_SUFFIXES else None
    if not source:
        return []
    shebang = _SHEBANG.match(source)
    language = None
    if suffix == "py":
        language = "python"
    elif suffix in _SHELL_SUFFIXES:
        language = "shell"
    elif shebang and not suffix:
        language = "python" if shebang.group(1).startswith(b"python") else "shell"
    found = check_source(path, source, language)
    if found and language == "python" and _TEMPLATE.search(source):
        found = [each._replace(severity=WARNING) for each in found]
    return found


def read(path: str) -> Optional[bytes]:
    """Return a file's content, or None if it is unreadable or too large to be source code."""
    try:
        with open(path, "rb") as file:
            return file.read() if os.fstat(file.fileno()).st_size <= _LARGEST_SOURCE else None
    except OSError:
        return None


def check_source(path: str, source: bytes, language: Optional[str], shares_gpus: bool = False) -> List[Finding]:
    """Check the content of a file whose `language` is "python", "shell" or None.

    With `shares_gpus`, a fixed GPU is an error, since it would put every task on the same one.
    """
    found = tokens.find(path, source)
    if language == "shell" and re.search(rb"^(?![ \t]*#[^!])[^\n]*\r$", source, re.M):
        # A few among many may be data, as in a here-document.
        is_throughout = 2 * source.count(b"\r\n") >= source.count(b"\n") or source.partition(b"\n")[0].endswith(b"\r")
        found.append(crlf(path, ERROR if is_throughout else WARNING))
    if language == "python" and not _has_bytecode(path, len(source)):
        from . import syntax

        fault = syntax.fault(source)
        if fault:
            found.append(
                Finding(
                    path,
                    ERROR,
                    "syntax-error",
                    f"line {fault[0]}: {fault[1].partition('. Did you')[0]}. No Python 3 accepts this, so fix it",
                )
            )
    fixed = _FIXED_GPU.search(source) if language and b"CUDA_VISIBLE_DEVICES" in source else None
    if fixed:
        line = source.count(b"\n", 0, fixed.start()) + 1
        is_certain = shares_gpus and not fixed.group(1) and not source.count(b'"""', 0, fixed.start()) % 2
        what = f"line {line} sets CUDA_VISIBLE_DEVICES, which undoes gpuhop's choice of GPU. Delete it"
        found.append(Finding(path, ERROR if is_certain else WARNING, "fixed-gpu", what))
    return found


def _has_bytecode(path: str, size: int) -> bool:
    """Tell whether Python has compiled this very file, as in an installed package."""
    folder, name = os.path.split(path)
    try:
        with open(os.path.join(folder, "__pycache__", f"{name[:-3]}.{sys.implementation.cache_tag}.pyc"), "rb") as file:
            return file.read(16)[4:] == struct.pack("<3I", 0, int(os.path.getmtime(path)) & 0xFFFFFFFF, size)
    except OSError:
        return False


def crlf(path: str, severity: str = ERROR) -> Finding:
    """Return the finding for a script with Windows line endings."""
    fix = f"perl -pi -e 's/\\r$//' {shlex.quote(path)}"
    return Finding(path, severity, "crlf", f"it has Windows line endings, which break it. Run: {fix}")
