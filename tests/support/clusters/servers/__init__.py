"""Real Slurm, SSH hosts and container engines on this machine, for the tests.

Needs root, cgroup v1 and `install.sh`. `start()` owns a cluster; `attach()` joins one from another process.
"""

from .cluster import Cluster, attach
from .daemons import ServerError
from .lifecycle import start

__all__ = ["Cluster", "ServerError", "attach", "start"]
