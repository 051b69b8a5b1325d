"""Every check reports what it finds as a `Finding`. Users' scripts rely on the codes."""

from typing import Collection, Iterable, List, NamedTuple

ERROR, WARNING = "error", "warning"
_STOPPED = "a check stopped it"

# Each code, and the cause that `why` gives for a job that it stopped.
CODES = {
    "missing-path": "corrupt-data",
    "unreadable": "corrupt-data",
    "empty-file": "corrupt-data",
    "cut-file": "corrupt-data",
    "bad-format": "corrupt-data",
    "lfs-pointer": "corrupt-data",
    "error-page": "corrupt-data",
    "dangling-link": "corrupt-data",
    "unfinished-download": "corrupt-data",
    "shard-gap": "corrupt-data",
    "syntax-error": "python-exception",
    "crlf": "crlf",
    "missing-entry": "bad-command",
    "not-executable": "bad-command",
    "token": "auth",
    "fixed-gpu": "device-ordinal",
    "separate-nodes": "nccl-setup",
    "shared-output": "bad-command",
    "sbatch-lines": "bad-command",
    "leaves-snapshot": "bad-command",
    "needs-slurm": "bad-command",
    "missing-module": "missing-module",
    "cpu-torch": "no-gpu",
    "arch-mismatch": "arch-mismatch",
    "driver-mismatch": "driver-mismatch",
    "no-compiler": "compile-error",
    "triton-gb10": "compile-error",
    "compile-may-hang": "compile-error",
    "low-disk": "disk-full",
    "quota": "disk-full",
    "small-shm": "shm-too-small",
}


class Finding(NamedTuple):
    """A finding is one error or warning about a file, or about a part of the environment."""

    path: str
    severity: str
    code: str
    message: str  # What is wrong, and what to do.

    def describe(self) -> str:
        return f"{self.path}: {self.message} [{self.code}]"


def errors(findings: Iterable[Finding], allowed: Collection[str] = ()) -> List[Finding]:
    """Return the findings that stop a job: the errors whose codes are not `allowed`."""
    return [finding for finding in findings if finding.severity == ERROR and finding.code not in allowed]


def refusal(blocking: List[Finding]) -> str:
    """Return the reason for a job that those errors have stopped."""
    more = f" (and {len(blocking) - 1:,} more)" if len(blocking) > 1 else ""
    return f"{_STOPPED}: {blocking[0].describe()}{more}"
