"""This module runs Slurm's commands on one cluster, in an environment that cannot change their meaning."""

import os
import re
from typing import Dict, Mapping, Sequence

from ...system import login
from ...system.commands import Completed
from ..base import Config

CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")

_TIMEOUT_SECONDS = 120.0
_VARIABLES = {"cluster": "SLURM_CLUSTERS", "slurm_conf": "SLURM_CONF"}  # By the target's setting.
# What an enclosing job, or the user's own output formats, would leak into a query.
_LEAKS = re.compile(r"SLURM(?!_CONF|_CLUSTERS$|_JWT$)|SRUN_|PMIX?_|SQUEUE_|SACCT_|SINFO_|SCANCEL_")
_USERS_DEFAULTS = ("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_CONSTRAINT")


class Commands:
    """This runs Slurm's commands for one target."""

    def __init__(self, config: Config) -> None:
        self._variables = {variable: config[name] for name, variable in _VARIABLES.items() if name in config}

    def run(self, argv: Sequence[str], timeout: float = _TIMEOUT_SECONDS) -> Completed:
        """Run a command. A login shell can be slow, so it is consulted only if Slurm cannot be found without it."""
        has_config = "SLURM_CONF" in {**os.environ, **self._variables} or any(map(os.path.exists, CONFIGS))
        env = login.environment_for(argv[0]) if has_config else login.environment()
        # Without this variable, a long list of an array's elements is cut short.
        return login.run(argv, timeout, env=dict(self.without_leaks(env), SLURM_BITSTR_LEN="0"))

    def sbatch(self, script: str, *options: str) -> Completed:
        """Run sbatch in the login shell's environment, which the job inherits, with the script as its input."""
        # SBATCH_* variables outrank the script, so only those about which it is silent may stay.
        env = {
            name: value
            for name, value in login.environment().items()
            if not name.startswith("SBATCH_")
            or (name in _USERS_DEFAULTS and f"#SBATCH --{name[7:].lower()}" not in script)
        }
        return login.run(["sbatch", *options], _TIMEOUT_SECONDS, script, {**env, **self._variables})

    def without_leaks(self, env: Mapping[str, str]) -> Dict[str, str]:
        return {**{name: value for name, value in env.items() if not _LEAKS.match(name)}, **self._variables}

    def settings_from_login(self) -> Dict[str, str]:
        """Return the settings with which every command goes where `sbatch` goes, though only that has a login shell."""
        env = {**login.environment(), **self._variables}
        found = {name: env[variable] for name, variable in _VARIABLES.items() if env.get(variable)}
        if found.get("slurm_conf") == os.environ.get("SLURM_CONF"):
            found.pop("slurm_conf", None)
        return found
