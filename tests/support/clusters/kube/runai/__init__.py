"""Fakes for both generations of the `runai` CLI. Each workload really runs, as a Kubernetes Job.

The executable only relays its arguments to a thread of the test's process, which plays the CLI and the control plane.
"""

from .handle import Runai

__all__ = ["Runai"]
