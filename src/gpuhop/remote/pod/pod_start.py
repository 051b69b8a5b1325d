"""This is what the runner does only in a pod, which runs the job's image already and holds just its own GPUs."""

import os
import pwd
import time
from array import array
from typing import Optional

from ..gpus import pool
from ..jobdir import secrets, starts, workspace
from ..jobdir.journal import Ledger
from ..jobdir.pod_spec import NODE_VARIABLE, REQUEUE_EXIT, RESTARTS_VARIABLE, SPEC_VARIABLE, PodSpec, control_folder
from ..jobdir.result import Result
from ..jobdir.spec import Job, Settings
from ..jobdir.starts import Start
from ..schedulers.managed_start import Limit, ManagedStart
from ..system import formatting
from ..system.causes import Cause
from ..system.files import known_fields, loads
from ..system.rendezvous import chosen_by_user, rendezvous

_MASTER_PORT = "29500"
# What is kept back from the budget, for the results to reach lasting storage or the client.
_SECONDS_TO_SAVE = 30.0
_SECONDS_TO_DOWNLOAD = 300.0
# The image is thrown away, so PEP 668 has nothing to protect.
_PIP = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "UV_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}


def take_spec() -> PodSpec:
    """Return the `PodSpec` that the entrypoint has passed, and remove it from the environment."""
    return known_fields(PodSpec, loads(os.fsencode(os.environ.pop(SPEC_VARIABLE))))


def node(spec: PodSpec) -> int:
    """Return this pod's number among the pods of its task."""
    return int(os.environ.get(NODE_VARIABLE, "0")) if spec.peers else 0


def claim(spec: PodSpec) -> Start:
    """Claim a start for this pod. The second and later pods of a task get theirs from `starts.claim_unlisted`."""
    if node(spec):
        return starts.claim_unlisted(spec.folder, spec.submission, node(spec))
    # Without lasting storage, only the service can tell that there were pods before this one.
    unseen = 0 if spec.is_durable else int(os.environ.get(RESTARTS_VARIABLE) or 0)
    start = starts.claim(spec.folder, spec.shard, spec.submission, former_is_dead=True, unseen=unseen)
    return start._replace(members=len(spec.peers) or 1)


def fit(spec: PodSpec, job: Job, settings: Settings) -> Settings:
    """Return the settings as they apply inside the pod, and adjust the environment to match."""
    os.environ.update({**_PIP, **os.environ})
    _provide_user(spec)
    if job.python_env:  # The image's setting is for the image's packages, and fails without its hf_transfer.
        os.environ.pop("HF_HUB_ENABLE_HF_TRANSFER", None)
    found = pool.discover(os.environ) if settings.gpus else None
    if settings.gpus and found and not found.gpus and not found.inherited:  # The image has no nvidia-smi.
        os.environ[pool.CUDA] = ",".join(map(str, range(settings.gpus)))
    env = dict(settings.env)
    if spec.peers:
        rendezvous_env = rendezvous(spec.peers[0], _MASTER_PORT, len(spec.peers), node(spec))
        env = {**rendezvous_env, **env, **chosen_by_user(env)}
    # A container sees all of its host's cores.
    default_slots = settings.cpus if job.kind == "sweep" and not settings.gpus else None
    slots = settings.slots or default_slots
    return settings._replace(image=None, mounts=[], nodes=None, share=True, env=env, slots=slots)


def _provide_user(spec: PodSpec) -> None:
    """Give a UID that the image does not know a name and a home folder, which pip and torch.compile need."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        for name in ("USER", "LOGNAME"):
            os.environ.setdefault(name, f"uid{os.getuid()}")
    home = os.environ.get("HOME", "/")
    if home != "/" and os.access(home, os.W_OK):
        return
    os.environ["HOME"] = f"{workspace.root(spec.folder)}/home"
    os.makedirs(os.environ["HOME"], exist_ok=True)
    # That folder may last, and one job's packages must not reach the next.
    packages = os.environ.setdefault("PYTHONUSERBASE", f"{control_folder(spec.name)}/python-user")
    os.environ["PATH"] = f"{packages}/bin:{os.environ.get('PATH', os.defpath)}"


class PodStart(ManagedStart):
    """In this start, the runner is in a pod, which may have a deadline and may be made again."""

    def __init__(self, start: Start, settings: Settings, spec: PodSpec) -> None:
        super().__init__(start, settings, spec.service)
        self._spec = spec
        self._cost_reason = f"reached its cost limit of {formatting.money(settings.cost_limit or 0)}"
        if settings.stage:
            self._cost_reason = f"used up its share, {formatting.money(settings.budget or 0)}, of the job's cost limit"
        self.attach_by_port = spec.attach_by_port

    @property
    def is_over_its_requeues(self) -> bool:
        return self._start.restarts > (self._settings.max_requeues if self._settings.requeue else 0)

    def begin(self, ledger: Ledger) -> None:
        """Set the attempt numbers, and load any stored secrets."""
        if self._spec.peers:
            ledger.attempts[0] = self._spec.attempt
        elif self._start.unseen:  # The client may hold those pods' logs, whose names must not be used again.
            used = self._start.unseen * (self._settings.retries + 1)
            ledger.attempts = array("I", (attempts + used for attempts in ledger.attempts))
        start = self._start
        if self._settings.secrets and secrets.are_stored(start.folder, start.submission, start.shard):
            secrets.load(start.folder, start.submission, start.shard)

    def limit(self) -> Optional[Limit]:
        """Return the earlier of the time limit and the pod's deadline, less the time to stop and hand over files."""
        own = super().limit()
        if self._spec.deadline is None:
            return own
        left = self._spec.deadline - time.time()
        for_results = _SECONDS_TO_SAVE if self._spec.is_durable else _SECONDS_TO_DOWNLOAD
        reserve = self._settings.grace + min(for_results, left / 10)
        seconds = max(left - reserve, left / 2, 0.001)
        if own and own.seconds <= seconds:
            return own
        if self._spec.is_paid_out:
            return Limit(seconds, self._cost_reason, Cause.COST_LIMIT)
        return Limit(seconds, f"reached the longest time that {self.service} allows")

    def conclude(self, result: Result, was_interrupted: bool) -> Result:
        starts_afresh = result.state == "timeout" and self._spec.is_requeued and not self._spec.is_durable
        if result.cause is not Cause.COST_LIMIT and not starts_afresh:
            result = super().conclude(result, was_interrupted)
        if not result.requeue:
            secrets.remove(self._start.folder, self._start.submission, self._start.shard)
        return result

    def billed_seconds(self, rate: float) -> float:
        if self._spec.deadline is None:
            return 0.0
        paid = self._spec.paid_seconds or 3600 * (self._settings.budget or 0) / rate
        return max(paid - (self._spec.deadline - time.time()), 0.0)

    def leave(self, result: Result) -> int:
        """Return the runner's exit code, which is REQUEUE_EXIT only if the service is to make the pod again."""
        code = super().leave(result)
        if result.requeue and self._spec.is_requeued:
            return REQUEUE_EXIT
        return 1 if code == REQUEUE_EXIT else code
