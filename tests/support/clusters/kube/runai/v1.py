"""The legacy CLI: `runai submit`, `runai describe job` and so on."""

import json
import re
import time
from typing import ClassVar

from .base import BaseCli
from .flags import Parsed, Refusal, Table, UsageError, boolean, duration, integer, not_modelled, number, one_of
from .manifest import Mount, from_secret
from .workloads import Workload

LONGEST_NAME = 49
VERSION = """\
Version: 2.16.57
BuildDate: 2024-06-04T09:12:41Z
GitCommit: 0000000000000000000000000000000000000000
GoVersion: go1.21.10
Compiler: gc
Platform: linux/amd64"""

SUBMIT = {
    **dict.fromkeys(["name", "image i", "image-pull-policy", "working-dir", "node-pools", "node-type"], str),
    **dict.fromkeys(["gpu-memory", "cpu", "cpu-limit", "memory", "memory-limit"], str),
    **dict.fromkeys(["environment e", "volume v", "pvc"], list),
    **dict.fromkeys(["backoff-limit", "run-as-uid", "run-as-gid"], integer),
    **dict.fromkeys(["command", "large-shm", "run-as-user", "interactive", "preemptible", "tty t", "stdin"], boolean),
    **dict.fromkeys(["service-type", "port", "job-name-prefix", "template"], not_modelled),
    "gpu g": number,
    "ttl-after-finish": duration,
}
LOGS = {"follow f": boolean, "timestamps": boolean, "tail t": integer, "since": duration, "since-time": str, "pod": str}
COLUMNS = ["NAME", "STATUS", "AGE", "NODE", "IMAGE", "TYPE", "PROJECT", "USER"]
COLUMNS += ["GPUs Allocated (Requested)", "PODs Running (Pending)", "SERVICE URL(S)"]


class Cli(BaseCli):
    EXPIRED = "User not authenticated, run the \u2018runai login\u2019 command."
    TIMED_OUT = "Unable to connect to the server: net/http: request canceled (Client.Timeout exceeded)"
    NO_PROJECT = "Please configure which project to use"
    UNKNOWN_PROJECT = "project {project} was not found. Please run 'runai list project' to view all avaliable projects"
    MISSING = (
        "The job {name} does not exist in project {project}."
        " If the job exists in a different project, use -p <project name>."
    )
    GLOBAL_FLAGS: ClassVar[Table] = {"project p": str, "loglevel": str}

    def commands(self):
        return {
            "version": ("version", {"short": boolean}),
            "whoami": ("whoami", {}),
            "submit": ("submit", SUBMIT),
            "list jobs": ("list", {"all-projects A": boolean}),
            "describe job": ("describe", {"output o": one_of("json", "yaml", "wide")}),
            "logs": ("logs", LOGS),
            "port-forward": ("forward", {"port": list, "address": not_modelled}),
            "delete job": ("delete", {}),
        }

    def complain(self, refusal: Refusal) -> None:
        if isinstance(refusal, UsageError):
            self.call.say(f"Error: {refusal}", "stderr")
        else:
            self.call.say(str(refusal))  # This generation reports most errors on stdout.

    def do_version(self, parsed: Parsed) -> None:
        self.call.say(VERSION.splitlines()[0] if parsed.flags.get("short") else VERSION)

    def do_whoami(self, parsed: Parsed) -> None:
        self.call.say("INFO[0000] User: researcher@example.com\nLogged in Id: researcher", "stderr")

    def do_submit(self, parsed: Parsed) -> None:
        given = parsed.flags
        if "name" in given:
            parsed.words.append(given["name"])
        name = self.name(parsed)
        _check_name(name)
        request = self.request(name, parsed)
        request.words = parsed.after_dashes
        request.gpus = given.get("gpu", 0)
        if request.gpus < 0 or (request.gpus > 1 and request.gpus % 1):
            raise Refusal("the number of GPUs must be a fraction below 1 or a whole number")
        if "gpu-memory" in given:
            request.annotations["gpu-memory"] = given["gpu-memory"]
        request.requests = {"cpu": given.get("cpu"), "memory": given.get("memory")}
        request.limits = {"cpu": given.get("cpu-limit"), "memory": given.get("memory-limit")}
        request.env = [_variable(text) for text in given.get("environment", [])]
        request.mounts = [*map(_host_path, given.get("volume", [])), *map(_claim, given.get("pvc", []))]
        request.keep_seconds = given.get("ttl-after-finish")
        if not self.workloads.create(request):
            raise Refusal(f"the job {name} already exists, please delete it first (use 'runai delete {name}')")
        self.call.say(f"The job '{name}' has been submitted successfully")
        self.call.say(f"You can run `runai describe job {name} -p {request.project}` to check the job status")

    def do_list(self, parsed: Parsed) -> None:
        if not parsed.flags.get("all-projects"):
            self.check_project(parsed)
            self.call.say(f"Showing jobs for project {self.site.project}")
        self.say_table([COLUMNS, *map(_row, self.workloads.look().values())])

    def do_describe(self, parsed: Parsed) -> None:
        workload = self.find(parsed)
        pods = [pod["metadata"]["name"] for pod in workload.pods]
        facts = {
            "name": workload.request.name,
            "namespace": self.site.namespace,
            "duration": _age(workload),
            "status": _status(workload),
            "trainer": "Train",
            "chiefName": pods[-1] if pods else "",
            "instances": [_instance(workload, pod) for pod in workload.pods],
            "priority": "N/A",
            "commandLine": workload.request.command_line,
        }
        if parsed.flags.get("output") == "json":
            self.call.say(json.dumps(facts, indent=4))
        else:
            self.say_table([[f"{key.upper()}:", value] for key, value in facts.items() if key != "instances"])

    def do_delete(self, parsed: Parsed) -> None:
        name = self.name(parsed)
        if name in self.workloads.look():
            self.workloads.delete(name)
            self.call.say(f"Job {name} deleted successfully.")
        else:  # Not an error: the exit code is 0.
            hint = "If the job exists in a different project, use -p <project-name>."
            self.call.say(f"Job {name} does not exist in project {self.site.project}. {hint}")


def _check_name(name: str) -> None:
    if len(name) > LONGEST_NAME:
        raise Refusal(f"The len {len(name)} of name {name} is too long, it should be less than {LONGEST_NAME}")
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", name):
        raise Refusal(
            "The job name must consist of lower case alphanumeric characters, '-' or '.',"
            " and must start and end with an alphanumeric character."
        )


def _variable(text: str) -> dict:
    name, value, *_ = f"{text}=".split("=")  # Like the real one, this loses a second "=" and all that follows.
    if secret := re.fullmatch("SECRET:([^,]+),(.+)", value):
        return from_secret(name, *secret.groups())
    return {"name": name, "value": value}


def _host_path(text: str) -> Mount:
    if not (parts := re.fullmatch("(/[^:]*):(/[^:]*)(?::(ro|rw))?", text)):
        raise Refusal(f"invalid volume: {text}")
    return Mount({"hostPath": {"path": parts[1]}}, parts[2], parts[3] == "ro")


def _claim(text: str) -> Mount:
    if not (parts := re.fullmatch("([^:]+):(/[^:]*)(?::(ro|rw))?", text)):
        raise Refusal(f"invalid --pvc, or a new claim, which the fake cannot make: {text}")
    return Mount({"persistentVolumeClaim": {"claimName": parts[1]}}, parts[2], parts[3] == "ro")


def _status(workload: Workload) -> str:
    return workload.reason or {"Completed": "Succeeded", "Initializing": "Pending"}.get(workload.phase, workload.phase)


def _age(workload: Workload) -> str:
    return f"{time.time() - workload.request.created:.0f}s"


def _instance(workload: Workload, pod: dict) -> dict:
    return {
        "status": pod["status"]["phase"].upper(),
        "name": pod["metadata"]["name"],
        "age": _age(workload),
        "node": pod["spec"].get("nodeName", "N/A"),
        "chief": pod is workload.pods[-1],
    }


def _row(workload: Workload) -> list[object]:
    request = workload.request
    node = workload.pods[-1]["spec"].get("nodeName", "-") if workload.pods else "-"
    allocated = "-" if workload.phase in ("Completed", "Failed") else f"{workload.allocated_gpus:g}"
    return [
        *(request.name, _status(workload), _age(workload), node, request.image, "Train", request.project, "researcher"),
        f"{allocated} ({request.gpus:g})",
        f"{workload.count('Running')} ({workload.count('Pending')})",
        "",
    ]
