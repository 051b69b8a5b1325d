"""Copies of gpuhop to which a scheduler or a cloud is added as a contributor would: one module and one registry entry."""

import shutil
from pathlib import Path

import gpuhop
import releases

HERE = Path(__file__).parent
# Where each module goes, and its entry.
EXTENSIONS = {
    "toyq": (
        "remote/schedulers",
        """Kind(
            "batch:BatchBackend",
            (*_settings(*_MACHINE, *_LOGIN), Setting("lane", "The lane to queue in.")),
            _QUEUE_CAN | {Can.NODES, Can.CHAINS},
            id_label="toyq",
            scheduler="toyq",
        )""",
    ),
    "toycloud": (
        "backends/cloud",
        """Kind(
            "cloud.backend:CloudBackend",
            _settings("ssh_args", "image", "linger", "boot_time", "api_url"),
            _QUEUE_CAN | {Can.PAID, Can.STOCK},
            id_label="pod",
            provider="toycloud:Toycloud",
            runs_pods=True,
            is_mirrored=True,
        )""",
    ),
}


def install(name, folder):
    """Make a copy of gpuhop that has the extension, and return the folder that holds its command."""
    package = folder / "src/gpuhop"
    shutil.copytree(Path(gpuhop.__file__).parent, package)
    place, entry = EXTENSIONS[name]
    shutil.copy(HERE / f"{name}.py", package / place)
    with (package / "backends/kinds.py").open("a") as registry:
        registry.write(f"KINDS[{name!r}] = {entry}\n")
    return releases.add_command(folder)
