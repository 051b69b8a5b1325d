"""These functions run Slurm's commands in an environment that cannot change their meaning."""

import os
import re
from typing import Dict, Sequence

from ...system import login
from ...system.commands import Completed

CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")

_TIMEOUT_SECONDS = 120.0
# What an enclosing job, or the user's own output formats, would leak into ours.
_LEAKS = re.compile(
    r"SLURM(?!_CONF|_CLUSTERS$|_JWT$)|SRUN_|PMIX?_|SQUEUE_|SACCT_|SINFO_|SCANCEL_|GPUHOP_(JOB|TASK|START)$"
)
_USERS_DEFAULTS = ("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_CONSTRAINT")


def run(argv: Sequence[str]) -> Completed:
    """Run a command. A login shell can be slow, so it is consulted only if Slurm cannot be found without it."""
    has_config = "SLURM_CONF" in os.environ or any(map(os.path.exists, CONFIGS))
    env = login.environment_for(argv[0]) if has_config else login.environment()
    return login.run(argv, _TIMEOUT_SECONDS, env=without_leaks(env))


def sbatch(script: str, *options: str) -> Completed:
    """Run sbatch in the login shell's environment, with the script as its input."""
    # SBATCH_* variables outrank the script, so only those about which it is silent may stay.
    env = {
        name: value
        for name, value in login.environment().items()
        if not name.startswith("SBATCH_") or (name in _USERS_DEFAULTS and f"#SBATCH --{name[7:].lower()}" not in script)
    }
    return login.run(["sbatch", *options], _TIMEOUT_SECONDS, script, without_leaks(env))


def without_leaks(env: Dict[str, str]) -> Dict[str, str]:
    return {name: value for name, value in env.items() if not _LEAKS.match(name)}
