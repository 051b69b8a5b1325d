"""The current CLI: `runai training standard submit`, `runai workload list` and so on."""

import json
import re
import time
from typing import ClassVar

from . import v2_submit
from .base import BaseCli
from .flags import Parsed, Refusal, Table, boolean, duration, integer, one_of
from .workloads import Workload

VERSION = "2.24.58"
NOTICE = f"""\
Warning: You are currently using version {VERSION}. A newer version 2.24.70 is available.
To update, run:
runai upgrade"""
TRACK = "To track the workload's status, run 'runai training standard describe {name}'"

PROJECT = {"project p": str}
LIST = PROJECT | {"all A": boolean, "json": boolean, "no-headers": boolean}
DESCRIBE = PROJECT | {"output o": one_of("table", "json", "yaml"), "pod-limit": integer, "event-limit": integer}
LOGS = PROJECT | {"follow f": boolean, "timestamps": boolean, "previous": boolean, "tail t": integer, "pod": str}
LOGS |= {"since": duration, "since-time": str, "wait-timeout": duration}


class Cli(BaseCli):
    EXPIRED = "Authentication failed. the token has expired\nLog in by running 'runai login'"
    TIMED_OUT = "context deadline exceeded (Client.Timeout exceeded while awaiting headers)"
    NO_PROJECT = (
        "project is missing.\n"
        "Set a default project by running 'runai project set <project-name>' or use flag -p <project-name>"
    )
    UNKNOWN_PROJECT = "project name: {project}, not found"
    MISSING = "workload not found"
    GLOBAL_FLAGS: ClassVar[Table] = {"config-file": str, "config-path": str, "debug d": boolean, "verbose": boolean}

    def commands(self):
        submit = v2_submit.table(self.site.new_portion_flag)
        verbs = {"submit": submit, "list": LIST, "describe": DESCRIBE, "logs": LOGS, "delete": PROJECT}
        forward = ("forward", PROJECT | {"port": list, "pod": str})
        return {
            "version": ("version", {}),
            "whoami": ("whoami", {}),
            "workload list": ("list", LIST),
            **{f"training standard {verb}": (verb, table) for verb, table in verbs.items()},
            **{f"training {verb}": (verb, table) for verb, table in verbs.items()},
            **{f"workspace {verb}": (verb, table) for verb, table in verbs.items()},
            **{f"{kind} port-forward": forward for kind in ("training standard", "training", "workspace")},
        }

    def find(self, parsed: Parsed) -> Workload:
        """The commands of one kind of workload find no other."""
        workload = super().find(parsed)
        if workload.request.kind != self.call.argv[0].title():
            raise Refusal(self.MISSING)
        return workload

    def complain(self, refusal: Refusal) -> None:
        self.call.say(f"Error: {refusal}", "stderr")

    def do_version(self, parsed: Parsed) -> None:
        self.call.say(f"runai-cli/{VERSION} sdk/{VERSION}")

    def do_whoami(self, parsed: Parsed) -> None:
        self.call.say("User: researcher@example.com")

    def do_submit(self, parsed: Parsed) -> None:
        name = self.name(parsed)
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
            raise Refusal(f"invalid workload name. {name}.")
        request = self.request(name, parsed)
        request.kind = self.call.argv[0].title()
        v2_submit.fill(request, parsed)
        if not self.workloads.create(request):
            raise Refusal(f"failed to submit: workload {name} already exists")
        self.call.say(f"Creating training {name}...\n{TRACK.format(name=name)}")

    def do_list(self, parsed: Parsed) -> None:
        if not parsed.flags.get("all"):
            self.check_project(parsed)
        elif "project" in parsed.flags:
            raise Refusal("if any flags in the group [all project] are set none of the others can be")
        workloads = self.workloads.look().values()
        if parsed.flags.get("json"):
            self._say_json({"workloads": [self._row(workload) for workload in workloads]})
        else:
            header = [] if parsed.flags.get("no-headers") else [["Workload", "Type", "Status", "Project"]]
            self.say_table(header + [[w.request.name, w.request.kind, w.phase, w.request.project] for w in workloads])

    def do_describe(self, parsed: Parsed) -> None:
        workload, given = self.find(parsed), parsed.flags
        if given.get("output") != "json":
            self.say_table([[f"{key.title()}:", value] for key, value in _general(workload).items()])
            return
        pods = [_pod(pod) for pod in _limited(workload.pods, given.get("pod-limit", 10))]
        events = _limited(self.workloads.events(workload), given.get("event-limit", 50))
        self._say_json(
            {
                "general": _general(workload),
                "workloadDetails": {},
                "compute": {},
                "storage": [],
                "networks": [],
                "podsInfo": {"pods": pods, "runningPods": workload.count("Running")},
                "events": [_event(event) for event in events],
                "issues": [],
            }
        )

    def do_delete(self, parsed: Parsed) -> None:
        name = self.find(parsed).request.name
        self.workloads.delete(name)
        self.call.say(f"Deleting training {name}...\n{TRACK.format(name=name)}")

    def _say_json(self, value: dict) -> None:
        if self.site.upgrade_notice:
            self.call.say(NOTICE)
        self.call.say(json.dumps(value, indent=2))

    def _row(self, workload: Workload) -> dict:
        request = workload.request
        if self.site.list_says_status:
            return {"name": request.name, "type": request.kind, "status": workload.phase}
        return {
            "id": request.id,
            "name": request.name,
            "type": request.kind,
            "phase": workload.phase,
            "projectName": request.project,
            "preemptible": True,
            "runningPods": workload.count("Running"),
            "allocatedResources": {"gpu": workload.allocated_gpus},
        }


def _limited(items: list, limit: int) -> list:
    return items if limit < 0 else items[:limit]


def _general(workload: Workload) -> dict:
    request = workload.request
    return {
        "name": request.name,
        "id": request.id,
        "type": request.kind,
        "phase": workload.phase,
        **({"phaseMessage": workload.message} if workload.message else {}),
        "project": request.project,
        "department": "default",
        "createdAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(request.created)),
        "environmentVariables": {variable["name"]: variable.get("value", "") for variable in request.env},
        "command" if request.replaces_entrypoint else "arguments": " ".join(request.words),
        "cliCommand": request.command_line,
    }


def _pod(pod: dict) -> dict:
    ended = pod["status"].get("containerStatuses", [{}])[0].get("state", {}).get("terminated", {})
    facts = {
        "name": pod["metadata"]["name"],
        "nodeName": pod["spec"].get("nodeName"),
        "k8sPhase": pod["status"]["phase"],
        "completedAt": ended.get("finishedAt"),
    }
    return {key: value for key, value in facts.items() if value}


def _event(event: dict) -> dict:
    return {
        "createdAt": event["metadata"]["creationTimestamp"],
        "message": event["message"],
        "reason": event["reason"],
        "source": event["reportingComponent"],
        "involvedObject": {key: event["involvedObject"][key] for key in ("uid", "kind", "name", "namespace")},
    }
