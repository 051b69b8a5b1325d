"""A workload for each shard. As on Slurm, the client and the pods share the job folder."""

import contextlib
import functools
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence

from ...model.capabilities import Can
from ...model.status import Record, Status
from ...model.target import Target
from ...remote.host import file_access
from ...remote.jobdir import paths, shard_state, submissions
from ...remote.jobdir.pod_spec import FIND_PYTHON, PodSpec
from ...remote.jobdir.spec import Job, Submission
from ...remote.system import files
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from .. import state
from ..base import Backend, HealthCheck, Pacer, Plan, sharing_advice
from ..pods import request
from . import cli, states

_REFUSAL = re.compile(r"unknown (flag|shorthand)|invalid|not found|missing|permission|forbidden|must |not exist", re.I)
# What a proxy or a broken connection says may hold those words too, as in "invalid character '<'".
_NO_ANSWER = re.compile(r"invalid character|timeout|timed out|deadline|\bEOF\b|connection|gateway|\b50[0-4]\b", re.I)


class RunaiBackend(Backend):
    capabilities = frozenset({Can.SHARDS, Can.RESOURCES, Can.REQUEUE, Can.MOUNTS, Can.FRACTIONS, Can.NODE_POOLS})
    tested_on = "a stand-in"
    runs_pods = True
    late_file_seconds = 10.0

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._config = target.settings
        self._cli = cli.Runai(self.transport, self._config)
        self._pacer = Pacer()
        self._workloads: dict[str, Json | None] = {}
        self._outage: str | None = None

    def locate(self, typed: list[str], base: str | None) -> list[tuple[str, bool]]:
        root = f"{self.storage_root()}/"
        found = super().locate([path for path, _ in request.locate(typed, base)], None)
        return [(path, exists or not path.startswith(root)) for path, exists in found]

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        settings = request.with_gpu_count(submission.settings)
        if settings.gpu_type:
            raise GpuhopError("on Run:ai the node pool chooses the type of GPU. Use --node-pool, and -g with a number")
        for key in self._config.keys() & {"namespace", "context", "kubeconfig", "linger"}:
            raise GpuhopError(f"`{key}` is for a runai target that has no `root`, and so goes through kubectl")
        if not re.fullmatch(r"[\w@%+./-]+", record.folder):
            raise GpuhopError(f"runai cannot pass on the path {record.folder}. Choose a `root` with a plain name")
        request_as = settings._replace(node_pool=settings.node_pool or self._config.get("node_pools", []))
        image, mounts = request.image(settings, self._config), self._mounts(settings.mounts)
        commands = {}
        for shard in submission.shards or range(job.shards):
            name = paths.unique_name(job.id, submission.number, shard)
            script = ["sh", f"{record.folder}/{paths.pod_spec(submission.number, shard)}.sh"]
            as_user = self._config.get("run_as_user", True)
            commands[shard] = self._cli.submit_arguments(name, image, request_as, mounts, as_user, script)
        scripts = [(shard, shlex.join(["runai", *words])) for shard, words in commands.items()]
        advice = sharing_advice(settings.per_gpu or 1, settings.mps)
        description = request.describe(settings, len(commands), "Run:ai workload")
        return Plan(submission._replace(settings=settings), description, advice, scripts, image, placement=commands)

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> str | None:
        call, folder, number = self.transport.call, record.folder, plan.submission.number
        self._pacer.hurry()
        if not call(submissions.claim, folder, plan.submission.to_json(), token):
            return "the connection dropped while it was being submitted"
        for count, (shard, arguments) in enumerate(plan.placement.items()):
            name = paths.unique_name(record.id, number, shard)
            spec = PodSpec(name, "Run:ai", folder, number, shard, is_requeued=plan.submission.settings.requeue)
            path = f"{folder}/{paths.pod_spec(number, shard)}"
            call(file_access.put, path, files.pack(spec._asdict()))
            call(file_access.put, f"{path}.sh", os.fsencode(f"set -- {folder}/{paths.RUNNER} pod {path}{_script()}"))
            if secrets:
                call(
                    file_access.put, f"{folder}/{paths.secrets(number, shard)}", files.pack({"secrets": secrets}), 0o600
                )
            try:
                self._cli.run(arguments)
            except (cli.Failed, cli.LoggedOut) as error:
                exists = False if isinstance(error, cli.LoggedOut) else self._exists(name)
                if exists is False and (isinstance(error, cli.LoggedOut) or _is_refusal(str(error))):
                    if count:
                        return f"{error}\nIt took the first {count} workloads; `resume` will submit the rest"
                    call(submissions.withdraw, folder, number)
                    raise GpuhopError(f"Run:ai refused the job: {error}") from None
                if not exists:
                    return str(error)
            call(file_access.put, f"{folder}/{paths.native_id(number, shard)}", name.encode())
        return None

    def status(self, records: Sequence[Record], patiently: bool = False) -> list[Status]:
        folders = [record.folder for record in records]
        surveys = self.transport.call(shard_state.with_verdicts, folders)
        self._pacer.is_news(state.milestones(surveys))
        shards = self._named(records, surveys)
        unsettled = [name for name, (_, shard) in shards.items() if states.is_unsettled(shard)]
        if unsettled and (not patiently or self._pacer.is_due or not self._workloads.keys() >= set(unsettled)):
            self._ask(unsettled)
            # Run:ai first: once it says that a workload has ended, the folder is final.
            surveys = self.transport.call(shard_state.with_verdicts, folders)
            shards = self._named(records, surveys)
        for name, (prefix, shard) in shards.items():
            shard.update(name=name, workload=shard["saved"] or self._workloads.get(name))
            self._tidy(prefix, shard)
        judge = functools.partial(states.judge, outage=self._outage)
        statuses = (state.combine(record, facts, judge) for record, facts in zip(records, surveys, strict=True))
        return [status._replace(is_elsewhere=False) for status in statuses]

    def cancel(self, status: Status, grace: float) -> None:
        folder = status.record.folder
        shards = self._named([status.record], self.transport.call(shard_state.with_verdicts, [folder]))
        for _, shard in shards.values():
            self.transport.call(submissions.mark_cancelled, folder, shard["submission"])
        deadline = time.monotonic() + grace + 15
        while time.monotonic() < deadline and any(states.is_working(shard) for _, shard in shards.values()):
            time.sleep(0.2)
            shards = self._named([status.record], self.transport.call(shard_state.with_verdicts, [folder]))
        for name, (prefix, shard) in shards.items():
            if states.is_unsettled(shard):
                self._cli.delete(name)
                self.transport.call(file_access.discard, f"{prefix}.secrets")
        self._pacer.hurry()

    def port_forwarder(self, status: Status, start: str) -> list[str]:
        """The command that reaches a port of that start's pod. `runai exec` takes no piped input."""
        owner = self.transport.call(file_access.read, f"{status.record.folder}/{paths.owner(start)}") or b""
        number = files.unpack(owner, start)["submission"]
        return self._cli.forwarder(paths.unique_name(status.record.id, number, paths.parse_start(start)[0]))

    def delete(self, record: Record, newest: int | None = None) -> None:
        with contextlib.suppress(cli.Failed, cli.LoggedOut):
            for name in self._cli.phases():
                if re.fullmatch(rf"gpuhop-{record.id}(-\d+)+", name):
                    self._cli.delete(name)
        super().delete(record, newest)

    def health_checks(self) -> list[HealthCheck]:
        def project() -> str:
            name = self._config.get("project", "your default project")
            return f"{name} holds {len(self._cli.phases())} of gpuhop's workloads"

        return [
            HealthCheck("runai", lambda: f"generation {self._cli.generation} of the command", None, is_vital=True),
            HealthCheck("project", project, "Run `runai login`, and check `project`"),
        ]

    def _mounts(self, typed: Sequence[str]) -> list[request.Mount]:
        """Unless one of them holds the root, it is taken for a folder that every node has."""
        root = self.storage_root()
        volume = [f"{self._config['volume']}:{root}"] if "volume" in self._config else []
        mounts = request.mounts([*self._config.get("mounts", []), *volume, *typed])
        holders = sorted((mount for mount in mounts if mount.holds(root)), key=lambda mount: len(mount.path))
        for source, path, is_read_only in holders[-1:]:
            if not is_read_only and (source == path or not source.startswith("/")):
                return mounts
        return [*(mount for mount in mounts if mount.path != root), request.Mount(root, root)]

    def _exists(self, name: str) -> bool | None:
        """None if Run:ai never says."""
        exists = None
        for pause in (0, 1, 2):
            time.sleep(pause)
            with contextlib.suppress(cli.Failed, cli.LoggedOut):
                if self._cli.describe(name):
                    return True
                exists = False
        return exists

    def _ask(self, names: list[str]) -> None:
        self._pacer.asked()
        try:
            phases = self._cli.phases()
            self._workloads = {name: self._detail(name, phases.get(name)) for name in names}
            self._outage = None
        except (cli.Failed, cli.LoggedOut) as error:
            self._workloads, self._outage = dict.fromkeys(names), str(error)

    def _detail(self, name: str, phase: str | None) -> Json | None:
        if phase == "running":
            return {"phase": phase, "detail": ""}
        description = self._cli.describe(name)  # Also for one that the list may have left out.
        if description is None:
            return None
        phase = phase or str(description.get("general", {}).get("phase") or description.get("status")).lower()
        said = self._cli.last_words(name) if phase in states.ENDED else ""
        return {
            "phase": phase,
            "detail": cli.explain(description),
            "said": said,
            "is_oom": "OOMKilled" in str(description),
        }

    def _tidy(self, prefix: str, shard: Json) -> None:
        """Once a shard is over, Run:ai must not start it again, and its secrets go."""
        workload, summary = shard["workload"] or {}, shard["summary"] or {}
        has_result = summary.get("ended") and not summary.get("requeue")
        if shard["saved"] or not (has_result or states.is_over(workload)):
            return
        with contextlib.suppress(cli.Failed, cli.LoggedOut):
            if summary.get("state") != "succeeded" and (has_result or workload["phase"] not in states.ENDED):
                self._cli.delete(shard["name"])
            self.transport.call(
                file_access.put, f"{prefix}.verdict", files.pack(workload or {"phase": "deleted", "detail": ""})
            )
            self.transport.call(file_access.discard, f"{prefix}.secrets")

    @staticmethod
    def _named(records: Sequence[Record], surveys: list[Json]) -> dict[str, tuple[str, Json]]:
        """Each shard by its workload's name, with the start of the paths of its submission's files."""
        return {
            paths.unique_name(record.id, shard["submission"], number): (
                f"{record.folder}/{paths.SUBMISSIONS}/{shard['submission']}.{number}",
                shard,
            )
            for record, facts in zip(records, surveys, strict=True)
            for number, shard in enumerate(facts.get("shards", []))
        }


def _is_refusal(error: str) -> bool:
    return bool(_REFUSAL.search(error)) and not _NO_ANSWER.search(error)


def _script() -> str:
    return FIND_PYTHON.replace("\nexit ", f"\necho {shlex.quote(request.NO_PYTHON)}\nexit ")
