"""This module reads Slurm's compact form of a list of hosts."""

import re
from typing import List


def expand(hosts: str) -> List[str]:
    """Return the names in a host list such as `n[01-03,7],rack[1-2]-a`."""
    names = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hosts):
        match = re.search(r"\[([\d,-]+)\]", pattern)
        if not match:
            names.append(pattern)
            continue
        for first, _, last in (part.partition("-") for part in match.group(1).split(",")):
            for number in range(int(first), int(last or first) + 1):
                names += expand(pattern[: match.start()] + str(number).zfill(len(first)) + pattern[match.end() :])
    return names
