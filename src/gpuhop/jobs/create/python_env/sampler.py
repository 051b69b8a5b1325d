"""These functions see to it that `--sampler tpe` finds Optuna on the target: in the job's Python, or in its own."""

import hashlib
import re

from ....backends.base import Backend
from ....remote.checks import entry_points
from ....remote.host import python_envs
from ....remote.jobdir.spec import Job, Settings
from ....remote.python_env.spec import REQUIREMENTS, EnvSpec
from . import versions

_REQUIREMENT = "optuna>=3,<6"
_PYTHON = ">=3.9"
_NAMES_OPTUNA = re.compile(r"(?im)^[\s-]*(\S+::)?optuna(?![\w.-])")
# A --setup command that only chooses an environment, and so may run on a login node.
_CHOOSES_PYTHON = re.compile(
    r"((source|\.) +\S+/bin/activate|(conda|mamba|micromamba) +activate +\S+|(module +load|ml) .+|export +\w+=\S+)"
)


def env_spec() -> EnvSpec:
    """Return the spec of the environment that is built where the job's Python has no Optuna."""
    digest = hashlib.sha256(f"sampler {_REQUIREMENT}".encode()).hexdigest()[:12]
    return EnvSpec(digest, "optuna", {REQUIREMENTS: f"{_REQUIREMENT}\n"}, _PYTHON, versions.expand(_PYTHON))


def job_has_optuna(backend: Backend, job: Job, settings: Settings, python_env: EnvSpec | None) -> bool:
    """Tell whether it is certain, before the job starts, that its own Python will have Optuna."""
    if python_env:
        return any(map(_NAMES_OPTUNA.search, python_env.files.values()))
    if settings.image or backend.kind.runs_pods:
        return False
    harmless = [
        line for line in settings.setup if _CHOOSES_PYTHON.fullmatch(line) and not re.search(r"[;&|`(\n]", line)
    ]
    python, workdir = entry_points.python_of(settings.entries), None if job.snapshot else job.workdir
    setup = [*settings.target_setup, *harmless]
    return backend.transport.call(python_envs.has_optuna, python, workdir, setup, dict(settings.env))
