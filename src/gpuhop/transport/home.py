"""The client's own folder."""

import os


def home() -> str:
    if chosen := os.environ.get("GPUHOP_HOME"):
        return os.path.abspath(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_data_dir("gpuhop")


def rentals() -> str:
    """Holds a file for each rented machine that may still exist."""
    return f"{home()}/rentals"
