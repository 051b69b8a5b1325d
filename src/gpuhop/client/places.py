"""Where gpuhop keeps things on the client."""

import os

PROJECT_FILE = "gpuhop.toml"


def user_config() -> str:
    if chosen := os.environ.get("GPUHOP_CONFIG"):
        return os.path.expanduser(chosen)
    import platformdirs

    return os.path.join(platformdirs.user_config_dir("gpuhop"), "config.toml")


def project_root(folder: str) -> str:
    return nearest(folder, ".git") or nearest(folder, PROJECT_FILE) or folder


def nearest(start: str, *names: str) -> str | None:
    """The closest folder, from `start` upwards, that holds one of `names`."""
    folder = start
    while not any(os.path.exists(os.path.join(folder, name)) for name in names):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder
