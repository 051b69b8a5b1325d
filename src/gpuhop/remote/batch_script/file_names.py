"""This module fills in the patterns, such as `%x-%j.out`, by which Slurm names output files."""

import re
from typing import Mapping

_NO_INDEX = "4294967294"  # What Slurm puts for %a outside an array.
_WIDEST = 10


def fill(pattern: str, env: Mapping[str, str]) -> str:
    """Return the file name for the script, or for the task of a step, that has these SLURM_* variables."""
    if "\\" in pattern:  # A backslash turns all patterns off.
        return re.sub(r"\\(\\?)", r"\1", pattern)
    job, step = env.get("SLURM_JOB_ID", ""), env.get("SLURM_STEP_ID")
    index = env.get("SLURM_ARRAY_TASK_ID", _NO_INDEX)
    numbers = {
        "A": env.get("SLURM_ARRAY_JOB_ID", job),
        "a": index,
        "b": index[-1],
        "J": job,
        "j": job,
        "n": "0",
        "t": env.get("SLURM_PROCID", "0"),
        **({"s": step} if step else {}),
    }
    texts = {
        "%": "%",
        "N": env.get("SLURMD_NODENAME", "").partition(".")[0],
        "s": "batch",
        "u": env.get("SLURM_JOB_USER", ""),
        "x": env.get("SLURM_JOB_NAME", ""),
    }

    def replace(match: "re.Match[str]") -> str:
        width, letter = min(int(match.group(1) or 0), _WIDEST), match.group(2)
        if letter in numbers:
            return numbers[letter].zfill(width) + (f".{step}" if letter == "J" and step else "")
        return texts.get(letter, match.group())

    return re.sub(r"%([0-9]*)(.)", replace, pattern)
