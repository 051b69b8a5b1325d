"""What the two CLIs have in common."""

import functools
from collections.abc import Callable
from typing import ClassVar

from . import flags
from .flags import Parsed, Refusal, Table, UsageError, boolean
from .manifest import Request
from .workloads import Workload


class BaseCli:
    """Answers one call. A subclass gives the texts, the commands, and a `do_VERB` for each verb."""

    EXPIRED: str
    TIMED_OUT: str
    NO_PROJECT: str
    UNKNOWN_PROJECT: str
    MISSING: str
    GLOBAL_FLAGS: ClassVar[Table]

    def __init__(self, site, call) -> None:
        self.site, self.call, self.workloads = site, call, site.workloads

    def commands(self) -> dict[str, tuple[str, Table]]:
        """For the words of each command, its verb and its flags."""
        raise NotImplementedError

    def parse(self) -> tuple[str, Callable[[], None]]:
        argv, commands = self.call.argv, self.commands()
        for command, (verb, own_flags) in commands.items():
            words = command.split()
            if argv[: len(words)] == words:
                table = own_flags | self.GLOBAL_FLAGS | {"help h": boolean}
                parsed = flags.parse(argv[len(words) :], table)
                if parsed.flags.get("help"):
                    return "help", functools.partial(self.call.say, flags.usage(command, table))
                return verb, functools.partial(getattr(self, f"do_{verb}"), parsed)
        if argv in ([], ["--help"], ["-h"], ["help"]):
            return "help", functools.partial(self.call.say, "\n  ".join(["Available Commands:", *commands]))
        known = max(n for n in range(len(argv)) if any(command.split()[:n] == argv[:n] for command in commands))
        raise UsageError(f'unknown command "{argv[known]}" for "{" ".join(["runai", *argv[:known]])}"')

    def check_project(self, parsed: Parsed) -> None:
        project = parsed.flags.get("project")
        if not project and not self.site.default_project:
            raise Refusal(self.NO_PROJECT)
        if project and project != self.site.project:
            raise Refusal(self.UNKNOWN_PROJECT.format(project=project))

    def name(self, parsed: Parsed) -> str:
        if len(parsed.words) != 1:
            raise UsageError(f"accepts 1 arg(s), received {len(parsed.words)}")
        self.check_project(parsed)
        return parsed.words[0]

    def find(self, parsed: Parsed) -> Workload:
        name = self.name(parsed)
        if not (workload := self.workloads.look().get(name)):
            raise Refusal(self.MISSING.format(name=name, project=self.site.project))
        return workload

    def request(self, name: str, parsed: Parsed) -> Request:
        """Reads the submit flags that both generations spell alike."""
        given = parsed.flags
        if not given.get("image"):
            raise Refusal("image must be set")
        own_ids = given.get("run-as-user")
        return Request(
            name=name,
            project=self.site.project,
            command_line=" ".join(["runai", *self.call.argv]),
            image=given["image"],
            never_pull=given.get("image-pull-policy", "").lower() == "never",
            replaces_entrypoint=given.get("command", False),
            working_dir=given.get("working-dir"),
            large_shm=given.get("large-shm", False),
            uid=given.get("run-as-uid", self.call.uid if own_ids else None),
            gid=given.get("run-as-gid", self.call.gid if own_ids else None),
            backoff_limit=given.get("backoff-limit", 6),
            recreations_left=2 if self.site.recreate_failed else 0,
        )

    def do_logs(self, parsed: Parsed) -> None:
        workload, given = self.find(parsed), parsed.flags
        if not workload.pods:
            raise Refusal(f"no pods found for {workload.request.name}")
        options = [f"--{name}={given[name]}" for name in ("follow", "tail", "timestamps", "previous") if name in given]
        options += [f"--since={given['since']}s"] if "since" in given else []
        options += [f"--since-time={given['since-time']}"] if "since-time" in given else []
        pod = given.get("pod", workload.pods[-1]["metadata"]["name"])
        if complaint := self.call.pass_on(self.workloads.pod_command("logs", pod, options)):
            raise Refusal(complaint)

    def do_forward(self, parsed: Parsed) -> None:
        workload = self.find(parsed)
        if not workload.count("Running") or not parsed.flags.get("port"):
            raise Refusal(f"no running pod or no port for {workload.request.name}")
        pod = workload.pods[-1]["metadata"]["name"]
        (ports,) = parsed.flags["port"]
        with self.workloads.port_bridged(int(ports.partition(":")[0])):
            if complaint := self.call.pass_on(self.workloads.pod_command("port-forward", pod, [ports])):
                raise Refusal(complaint)

    def say_table(self, rows: list[list[object]]) -> None:
        widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
        for row in rows:
            self.call.say("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
