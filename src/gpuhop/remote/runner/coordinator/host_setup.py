"""These functions prepare the first node for a job with an image, before any container starts."""

import os
from typing import Callable, Dict, Mapping, Optional

from ...containers import images
from ...jobdir import paths, starts
from ...jobdir.spec import Settings
from ...system import formatting
from ...system.causes import Cause
from ...system.errors import JobError
from ...system.loop import Loop
from ...system.spawn import Environment, Launch, Spawner
from .. import setup


def run(
    loop: Loop,
    start: starts.Start,
    settings: Settings,
    markers: Mapping[str, str],
    on_success: Callable[[Dict[str, str]], None],
    on_failure: Callable[[JobError], None],
) -> None:
    """Run the target's setup, and pull the image if the login node could not. `on_success` gets what it exported.

    That setup runs outside the image, since it may be what provides the container runtime.
    """
    commands = list(settings.target_setup)
    if images.is_missing(start.folder, settings) and not os.path.isabs(settings.image or ""):
        commands.append(images.pull_command(start.folder, settings.image or ""))
    if not commands:
        on_success({})
        return
    log_path = f"{start.folder}/{paths.setup_log(start.name, 0)}"

    def ended(code: int, env: Optional[Environment]) -> None:
        if code == images.PULL_FAILED:
            reason = f"its image cannot be pulled on the node: {starts.log_tail(log_path)}"
            on_failure(JobError(reason, Cause.IMAGE_PULL))
        elif env is None:
            on_failure(JobError(formatting.setup_failure(code), Cause.SETUP_FAILED))
        else:
            on_success(
                {name: value for name, value in env.items() if os.environ.get(name) != value and name not in markers}
            )

    with open(log_path, "ab") as log:
        launch = Launch([], {**os.environ, "SHLVL": "1", **markers}, start.folder, log.fileno())
        setup.run(loop, Spawner(), commands, launch, ended)
