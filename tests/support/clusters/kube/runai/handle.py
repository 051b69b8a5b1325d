"""What a test sees of a pretend Run:ai site."""

import contextlib
from pathlib import Path

from . import relay, v1, v2
from .flags import Refusal
from .workloads import Workloads

GENERATIONS = {1: v1.Cli, 2: v2.Cli}


class Runai:
    # Switches, to set at any time.
    failure_text = ""  # What `fail_next` says in place of a time-out.
    recreate_failed = False  # Jobs submitted from now on run three times if they fail, even with backoff limit 0.
    default_project = False  # The user has chosen a default project, so `-p` may be left out.
    new_portion_flag = False  # v2 spells it --gpu-memory-portion-request.
    upgrade_notice = True  # v2 prints a notice before JSON.
    list_says_status = False  # v2 lists `status` in place of `phase`.

    def __init__(self, kube, generation: int, folder: Path, project: str, namespace: str | None, user: str) -> None:
        self.project = project
        self.path = Path(folder) / "runai"
        self.logged_in = True
        self._cli = GENERATIONS[generation]
        self._calls: list[list[str]] = []
        self._failures: dict[str, list[bool]] = {}
        with contextlib.ExitStack() as stack:
            self.namespace = namespace or stack.enter_context(kube.namespace())
            self.workloads = Workloads(kube, self.namespace)
            stack.callback(self.workloads.forget)
            stack.enter_context(relay.serve(self.path, kube.root / "sockets", user, self._answer))
            self._clean_up = stack.pop_all()

    def __enter__(self) -> "Runai":
        return self

    def __exit__(self, *_: object) -> None:
        self._clean_up.close()

    def calls(self) -> list[list[str]]:
        """The arguments of each call so far, without the program's name."""
        return list(self._calls)

    def expire_login(self) -> None:
        self.logged_in = False

    def log_in(self) -> None:
        self.logged_in = True

    def preempt(self, name: str) -> None:
        """Evicts the workload's pod and returns. The workload is Pending until that pod is gone, then gets another."""
        self.workloads.preempt(name)

    def fail_next(self, verb: str, after: bool = False) -> None:
        """Makes the next such call time out, before or after it has taken effect. Failures queue up."""
        if verb not in ("submit", "list", "describe", "logs", "delete", "whoami"):
            raise ValueError(f"no such verb: {verb}")
        self._failures.setdefault(verb, []).append(after)

    def _answer(self, call: relay.Call) -> int:
        self._calls.append(call.argv)
        cli = self._cli(self, call)
        try:
            verb, act = cli.parse()
            if verb not in ("help", "version") and not self.logged_in:
                raise Refusal(cli.EXPIRED)
            if self._failures.get(verb):
                if self._failures[verb].pop(0):
                    call.mute_stdout = True
                    act()
                    call.mute_stdout = False
                raise Refusal(self.failure_text or cli.TIMED_OUT)
            act()
        except Refusal as refusal:
            cli.complain(refusal)
            return 1
        return 0
