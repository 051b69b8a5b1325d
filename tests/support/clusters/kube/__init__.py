"""A real one-node Kubernetes in a closed network namespace, and fakes for Run:ai's CLIs on top of it.

Needs root, cgroup v1 and `install.sh`. Every `shared()` of one pytest run yields the same cluster.
"""

from .cluster import Kube
from .sharing import shared

__all__ = ["Kube", "shared"]
