"""This module provides Environment Modules' and Lmod's `module` to a bash that has not inherited it."""

import re
from typing import Sequence

# zsh, tcsh and fish export no functions, and dash drops those of bash. The variables of the module system do arrive.
_DEFINE = """
if ! declare -F module >/dev/null && [ -r "${MODULESHOME:-}/init/bash" ]; then . "$MODULESHOME/init/bash"; fi
"""


def shell_functions(commands: Sequence[str]) -> str:
    """Return the bash that lets those commands use `module`, or "" if they cannot need it."""
    return _DEFINE if any(re.search(r"\b(module|ml|source)\b|(^|\s)\. ", command) for command in commands) else ""
