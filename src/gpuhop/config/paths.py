"""These functions say where gpuhop keeps things on the client."""

import os
from collections.abc import Callable

from ..remote.system import ownership

PROJECT_FILE = "gpuhop.toml"


def user_config() -> str:
    """Return the path of the user's config file."""
    if chosen := os.environ.get("GPUHOP_CONFIG"):
        return os.path.expanduser(chosen)
    import platformdirs

    return os.path.join(platformdirs.user_config_dir("gpuhop"), "config.toml")


def project_root(folder: str) -> str:
    """Return the closest folder upwards with a .git, or else with a trusted gpuhop.toml, or else `folder`."""
    return nearest(folder, ".git") or project_folder(folder, lambda warning: None) or folder


def project_folder(start: str, warn: Callable[[str], None]) -> str | None:
    """Return the closest folder whose gpuhop.toml can be trusted. That file can run commands as this user."""
    folder = nearest(start, PROJECT_FILE)
    while folder and (owner := ownership.untrusted_owner(os.path.join(folder, PROJECT_FILE), start)):
        warn(f"{os.path.join(folder, PROJECT_FILE)} is ignored, since it belongs to another user ({owner})")
        folder = None if folder == os.path.dirname(folder) else nearest(os.path.dirname(folder), PROJECT_FILE)
    return folder


def nearest(start: str, *names: str) -> str | None:
    """Return the closest folder, from `start` upwards, that holds one of `names`."""
    folder = start
    while not any(os.path.exists(os.path.join(folder, name)) for name in names):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def home() -> str:
    """Return the folder of the client's own data, such as its job records."""
    if chosen := os.environ.get("GPUHOP_HOME"):
        return os.path.abspath(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_data_dir("gpuhop")


def rentals_folder() -> str:
    """Return the folder that holds a file for each rented machine that may still exist."""
    return f"{home()}/rentals"


def job_ssh_folder(job_id: str) -> str:
    """Return the folder of the SSH keys and the host entry that `--ssh` makes for a job."""
    return f"{home()}/ssh/jobs/{job_id}"
