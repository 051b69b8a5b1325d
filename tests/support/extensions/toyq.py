"""This is the made-up scheduler toyq as a `Scheduler`. The tests add it to a copy of gpuhop, as `remote/schedulers/toyq.py`."""

from typing import Dict, List, Mapping, Optional, Sequence

from ..jobdir.result import Outcome
from ..jobdir.spec import Job, Settings
from ..system import login
from ..system.errors import GpuhopError, Unconfirmed
from .base import Allocation, Config, NativeState, Phase, Scheduler, ScriptHeader

_TIMEOUT_SECONDS = 60.0
_PHASES = {"W": Phase.QUEUED, "R": Phase.RUNNING}


class ToyqAllocation(Allocation):
    scheduler = "toyq"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.id = environ["TOYQ_JOB"]
        self._nodes = environ["TOYQ_NODES"].split()

    def nodes(self) -> List[str]:
        return self._nodes

    def launch_prefix(self, node: str) -> List[str]:
        return ["toyq", "on", node]


class Toyq(Scheduler):
    name = "toyq"
    title = "ToyQ"
    submit_command = "toyq"
    success_state = "OK"
    failures = {
        "KILLED": Outcome("cancelled", "cancelled in ToyQ, not through gpuhop"),
        "NOMEM": Outcome("oom", "ToyQ says that it ran out of memory"),
    }

    def script(self, job: Job, settings: Settings, config: Config, header: ScriptHeader) -> str:
        asked = {"name": header.name, "log": header.log, "folder": header.folder, "nodes": settings.nodes}
        asked["lane"] = config.get("lane", "normal")
        return "".join(
            ["#!/bin/sh\n", *(f"#TOYQ {key}={value}\n" for key, value in asked.items()), header.command, "\n"]
        )

    def submit(self, script: str, after: Optional[str]) -> str:
        done = login.run(["toyq", "submit", *([after] if after else [])], _TIMEOUT_SECONDS, script)
        if done.code == 2:
            raise GpuhopError(f"ToyQ refused the job: {done.output}")
        if done.code:
            raise Unconfirmed(done.output)
        return done.out.strip()

    def query(self) -> Dict[str, NativeState]:
        rows = (line.split() for line in _run("list").splitlines())
        return {
            name: NativeState(job_id, _PHASES.get(state, Phase.ENDED), state, "waiting in ToyQ")
            for job_id, state, name in rows
        }

    def cancel(self, ids: Sequence[str]) -> None:
        _run("kill", *ids)

    def allocation(self, environ: Mapping[str, str]) -> Optional[Allocation]:
        return ToyqAllocation(environ) if "TOYQ_JOB" in environ else None


def _run(*arguments: str) -> str:
    done = login.run(["toyq", *arguments], _TIMEOUT_SECONDS)
    if done.code:
        raise GpuhopError(done.output)
    return done.out


SCHEDULER = Toyq()
