"""Runs commands without the caller's environment, so that no proxy or credential reaches a server."""

import shlex
import subprocess

ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


class CommandError(subprocess.CalledProcessError):
    def __str__(self) -> str:
        return f"`{shlex.join(self.cmd)}` exited with {self.returncode}\n{self.stdout}{self.stderr}"


def run(
    *argv: object, check: bool = True, stdin: str = "", env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        [str(word) for word in argv],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        cwd="/",
        env=ENVIRONMENT | (env or {}),
    )
    if check and result.returncode:
        raise CommandError(result.returncode, result.args, result.stdout, result.stderr)
    return result
