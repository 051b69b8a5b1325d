"""An `Engine` runs Docker or Podman on this machine."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping

from ...remote.system.commands import run_command
from ...remote.system.errors import GpuhopError

NAMES = ("docker", "podman")
_TIMEOUT_SECONDS = 60
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Engine:
    """An `Engine` builds and pushes images. All that it prints meanwhile is progress, which is passed to `show`."""

    def __init__(self, name: str, show: Callable[[bytes], None]) -> None:
        self.name = name
        self._show = show

    @classmethod
    def find(cls, wanted: str | None, show: Callable[[bytes], None]) -> "Engine":
        """Return the wanted engine, or else the first that works.

        Docker is often installed with its daemon down, or without permission for the user.
        """
        errors = []
        candidates = [wanted] if wanted else NAMES
        for name in candidates:
            try:
                if not shutil.which(name):
                    raise GpuhopError(f"{name} is not installed here, or not on PATH")
                cls(name, show)._run("version")
                return cls(name, show)
            except GpuhopError as error:
                errors.append(str(error))
        raise GpuhopError("building an image needs Docker or Podman on this machine:\n" + "\n".join(errors))

    def build(self, name: str, file: str, context: str, architecture: str, arguments: Mapping[str, str]) -> str:
        """Build an image, check its architecture, and return its id."""
        options = [f"--platform=linux/{architecture}", f"--tag={name}", f"--file={file}"]
        options += [f"--build-arg={key}={value}" for key, value in arguments.items()]
        if self.name == "podman":
            options.append("--format=docker")  # Older Enroot reads no OCI manifest.
        emulation_hint = (
            f"If that says `exec format error`, install QEMU's binfmt, or build on an {architecture} machine"
        )
        self._run_streaming(["build", *options, context], f"See its output above. {emulation_hint}")
        image_id, built_for = self._run("image", "inspect", "--format={{.Id}} {{.Architecture}}", name).split()
        if built_for != architecture:
            raise GpuhopError(
                f"the image is for {built_for}, not {architecture}, so it was not pushed. "
                f"Choose a base image that exists for linux/{architecture}"
            )
        return image_id.removeprefix("sha256:")

    def push(self, name: str) -> str:
        """Push an image, and return its digest in the registry."""
        options = ["--digestfile=/dev/stdout"] if self.name == "podman" else []
        advice = f"See its output above. If it was denied, run: {self.name} login {name.partition('/')[0]}"
        if digests := re.findall(r"sha256:[0-9a-f]{64}", self._run_streaming(["push", *options, name], advice)):
            return str(digests[-1])
        raise GpuhopError(f"{self.name} pushed {name}, but named no digest")

    def _run_streaming(self, arguments: list[str], advice: str) -> str:
        """Run a long command, show its output as it comes, and return the end of it. `advice` is added to an error."""
        # An attestation makes the image an OCI index, which older Enroot and Singularity cannot read.
        env = {"BUILDX_NO_DEFAULT_ATTESTATIONS": "1", **os.environ}
        tail = b""
        with subprocess.Popen(
            [self.name, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env
        ) as process:
            for line in process.stdout or ():
                self._show(line.rstrip(b"\n") + b"\n")
                tail = (tail + line)[-4096:]
        if process.returncode:
            raise GpuhopError(f"{self.name} {arguments[0]} failed with exit code {process.returncode}. {advice}")
        return tail.decode(errors="replace")

    def _run(self, *arguments: str) -> str:
        """Run a short command, and return its output."""
        done = run_command([self.name, *arguments], _TIMEOUT_SECONDS)
        if done.code:
            raise GpuhopError(f"{self.name} says: {done.err.strip()[-1500:]}")
        return done.out


def parse_architecture(text: str) -> str:
    """Return Docker's name for an architecture, given a Docker platform or the output of `uname -m`."""
    name = text.removeprefix("linux/").removesuffix("/v8")
    if not name.replace("_", "").isalnum():
        raise ValueError(f"'{text}' is not a platform. Write, for example, linux/amd64 or linux/arm64")
    return _ARCHITECTURES.get(name, name)
