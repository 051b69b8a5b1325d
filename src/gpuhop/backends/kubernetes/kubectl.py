"""This module runs `kubectl`, and tells a refusal from an unreachable cluster."""

import json
import os
import re
import subprocess
from collections.abc import Mapping
from typing import Any

from ...remote.system.commands import NoAnswer, run_command, which
from ...remote.system.errors import GpuhopError
from ...transport import LoginFailed, Unreachable
from ...transport.rpc import Command
from ..pods.tail import Tail
from .manifest import CONTAINER

_TIMEOUT_SECONDS = 120.0
_LOGGED_OUT = re.compile(r"Unauthorized|must be logged in|provide credentials|getting credentials|token (has )?expired")
_NO_ANSWER = re.compile(
    r"Unable to connect|connection .*refused|refused - did you|timed? ?out|deadline exceeded|EOF|connection reset"
    r"|no such host|ServiceUnavailable|TooManyRequests|unable to handle|an error on the server|etcdserver|GOAWAY",
    re.IGNORECASE,
)


class Kubectl:
    """A `Kubectl` runs `kubectl` with a target's context, namespace and kubeconfig."""

    def __init__(self, config: Mapping[str, Any], how_to_log_in: str) -> None:
        self._how_to_log_in = how_to_log_in
        self._argv = ["kubectl", *(f"--{key}={config[key]}" for key in ("context", "namespace") if key in config)]
        if "kubeconfig" in config:  # The flag takes one file, and the variable a list.
            files = os.pathsep.join(map(os.path.expanduser, config["kubeconfig"].split(os.pathsep)))
            self._argv = ["env", f"KUBECONFIG={files}", *self._argv]

    def run(self, *arguments: str, document: object = None) -> str:
        """Run `kubectl` with `document` as JSON on its standard input, and return its output.

        Raise LoginFailed if it cannot log in, Unreachable if the cluster does not answer, and otherwise GpuhopError.
        """
        if not which("kubectl"):
            raise LoginFailed("kubectl is not installed here, or not on PATH")
        try:
            done = run_command(
                [*self._argv, *arguments], _TIMEOUT_SECONDS, "" if document is None else json.dumps(document)
            )
        except NoAnswer:
            raise Unreachable(f"kubectl gave no answer in {_TIMEOUT_SECONDS:g} s") from None
        if not done.code:
            return done.out
        lines = done.err.strip().splitlines()
        output = " ".join([line for line in lines if not re.match(r"[EWI]\d{4} ", line)] or lines[-1:])[-1500:]
        if _LOGGED_OUT.search(output):
            raise LoginFailed(f"the cluster does not accept your login. kubectl says: {output}\n{self._how_to_log_in}")
        if _NO_ANSWER.search(output) and not re.search(r"is invalid|Forbidden|BadRequest|denied", output):
            raise Unreachable(f"the cluster does not answer. kubectl says: {output}")
        raise GpuhopError(f"kubectl says: {output}")

    def json(self, *arguments: str, document: object = None) -> Any:
        """Run `kubectl`, and return its output parsed as JSON, or None if it printed nothing."""
        return json.loads(self.run(*arguments, "--output=json", document=document) or "null")

    def connector(self, pod: str) -> Command:
        """Return the connector that opens a shell in the pod with `kubectl exec`."""
        return Command(f"the pod {pod}", [*self._argv, "exec", "--stdin", pod, f"--container={CONTAINER}", "--"])

    def tail(self, pod: str, follow: bool) -> Tail:
        """Start reading the pod's log from its beginning."""
        argv = [*self._argv, "logs", pod, f"--container={CONTAINER}"]
        if follow:
            argv.append("--follow")
        null = subprocess.DEVNULL
        process = subprocess.Popen(argv, stdin=null, stdout=subprocess.PIPE, stderr=null, start_new_session=True)
        assert process.stdout
        fd = process.stdout.fileno()

        def stop() -> None:
            process.kill()
            process.wait()

        return Tail(iter(lambda: os.read(fd, 1 << 16), b""), stop)
