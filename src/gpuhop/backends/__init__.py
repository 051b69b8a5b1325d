"""A backend gets the runner started on one kind of target, and reports what became of it."""

import importlib

from ..model.target import Target
from ..remote.system.errors import GpuhopError
from .base import Backend

_CLASSES = {
    "local": "machine.BoxBackend",
    "ssh": "machine.BoxBackend",
    "slurm": "batch.SlurmBackend",
    "kubernetes": "kubernetes.backend.KubernetesBackend",
    "runai": "runai.backend.RunaiBackend",
    "runpod": "cloud.backend.RunpodBackend",
    "modal": "modal.backend.ModalBackend",
}
_connected: dict[str, Backend] = {}


def connect(target: Target) -> Backend:
    """One for each target, so that its jobs share a session."""
    if repr(target) not in _connected:
        _connected[repr(target)] = kind(target.backend_kind)(target)
    return _connected[repr(target)]


def forget() -> None:
    _connected.clear()


def kind(name: str) -> type[Backend]:
    if name not in _CLASSES:
        raise GpuhopError(f"this gpuhop does not know targets of kind '{name}'. Upgrade it")
    module, _, class_name = _CLASSES[name].rpartition(".")
    found: type[Backend] = getattr(importlib.import_module(f".{module}", __package__), class_name)
    return found
