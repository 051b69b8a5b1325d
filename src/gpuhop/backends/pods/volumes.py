"""This module decides which paths of a pod a copy may use."""

import os
from collections.abc import Sequence

from ...remote.system.errors import GpuhopError
from .request import Mount


def check_is_persistent(target: str, path: str, mounts: Sequence[Mount], is_written: bool) -> None:
    """Refuse a path that is on no mount, and so would be lost with the storage pod, or a write to a read-only one."""
    holders = [mount for mount in mounts if path.startswith("/") and mount.holds(os.path.normpath(path))]
    if not holders:
        raise GpuhopError(
            f"{target}:{path} is on no volume, and nothing else of a pod lasts. "
            f"Give a path under {' or '.join(mount.path for mount in mounts)}"
        )
    if is_written and (holder := max(holders, key=lambda mount: len(mount.path))).is_read_only:
        raise GpuhopError(f"{holder.path} is mounted read-only on {target}. Choose another path, or change `mounts`")
