"""A backend gets the runner started on one kind of target, and reports what became of it."""

from ..formats.errors import GpuhopError
from ..model.target import DEFAULT_ROOT, Target
from ..transport import Transport
from .base import Backend

_connected: dict[str, Backend] = {}


def connect(target: Target) -> Backend:
    """One for each target, so that its jobs share a session."""
    if repr(target) not in _connected:
        _connected[repr(target)] = kind(target.kind)(target, transport(target))
    return _connected[repr(target)]


def kind(name: str) -> type[Backend]:
    if name in ("local", "ssh"):
        from .box import BoxBackend

        return BoxBackend
    if name == "slurm":
        from .slurm.backend import SlurmBackend

        return SlurmBackend
    raise GpuhopError(f"this gpuhop does not know targets of kind '{name}'. Upgrade it")


def transport(target: Target) -> Transport:
    settings = target.settings
    root = settings.get("root", DEFAULT_ROOT)
    if "host" in settings:
        from ..transport.ssh import SshTransport

        return SshTransport(settings["host"], settings.get("ssh_args", []), root, settings.get("python"))
    from ..transport.local import LocalTransport

    return LocalTransport(root, settings.get("python"))
