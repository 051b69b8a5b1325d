"""The flags of `runai training standard submit`, and what they ask for."""

import shlex

from .flags import Parsed, Refusal, Table, boolean, duration, integer, not_modelled, number, one_of
from .manifest import Mount, Request, from_secret

LONGEST_VALUE = 10_000
PORTION_FLAGS = ("gpu-portion-request", "gpu-memory-portion-request")

FLAGS = {
    **dict.fromkeys(["project p", "image i", "working-dir", "node-type", "priority", "supplemental-groups"], str),
    **dict.fromkeys(["gpu-memory-request", "cpu-memory-request", "cpu-memory-limit"], str),
    **dict.fromkeys(["environment-variable e", "env-secret", "host-path", "existing-pvc"], list),
    **dict.fromkeys(["label", "annotation", "node-pools", "exclude-node"], list),
    **dict.fromkeys(["gpu-devices-request g", "backoff-limit", "run-as-uid", "run-as-gid"], integer),
    **dict.fromkeys(["cpu-core-request", "cpu-core-limit"], number),
    **dict.fromkeys(["termination-grace-period", "auto-deletion-time-after-completion"], duration),
    **dict.fromkeys(["command c", "large-shm", "run-as-user", "tty t", "stdin"], boolean),
    **dict.fromkeys(["environment", "template", "name-prefix", "new-pvc", "port"], not_modelled),
    "image-pull-policy": one_of("Always", "IfNotPresent", "Never"),
    "gpu-request-type": one_of("portion", "memory"),
    "restart-policy": one_of("Always", "OnFailure", "Never"),
    "preemptibility": one_of("preemptible", "non-preemptible"),
}


def table(new_portion_flag: bool) -> Table:
    return FLAGS | {PORTION_FLAGS[new_portion_flag]: number}


def fill(request: Request, parsed: Parsed) -> None:
    given = parsed.flags
    request.words = _through_one_string(parsed.after_dashes)
    request.labels = dict(map(_pair, given.get("label", [])))
    request.annotations = dict(map(_pair, given.get("annotation", [])))
    request.annotations["runai-submit-command"] = request.command_line
    _fill_gpus(request, given)
    request.requests = {"cpu": given.get("cpu-core-request"), "memory": given.get("cpu-memory-request")}
    request.limits = {"cpu": given.get("cpu-core-limit"), "memory": given.get("cpu-memory-limit")}
    request.env = [*map(_variable, given.get("environment-variable", [])), *map(_secret, given.get("env-secret", []))]
    request.mounts = [*map(_host_path, given.get("host-path", [])), *map(_claim, given.get("existing-pvc", []))]
    request.groups = [int(group) for group in given.get("supplemental-groups", "").split(",") if group]
    default = "Always" if request.kind == "Workspace" else "Never"  # The real default is unknown, so this is the worst.
    request.restart_policy = "Never" if given.get("restart-policy", default) == "Never" else "OnFailure"
    request.grace_seconds = given.get("termination-grace-period") or None
    request.keep_seconds = given.get("auto-deletion-time-after-completion") or None


def _fill_gpus(request: Request, given: dict) -> None:
    devices = given.get("gpu-devices-request")
    portion = next((given[flag] for flag in PORTION_FLAGS if flag in given), None)
    if devices is not None and devices < 1:
        raise Refusal("Invalid flags: gpu-devices-request must be a positive integer")
    if portion is not None and not 0 < portion <= 1:
        raise Refusal("Invalid flags: the GPU portion must be between 0 and 1")
    if "gpu-memory-request" in given:
        request.annotations["gpu-memory"] = given["gpu-memory-request"]
    elif portion is not None and portion < 1:
        request.gpus = portion
        if devices:
            request.annotations["gpu-fraction-num-devices"] = str(devices)
    else:
        request.gpus = devices or portion or 0


def _through_one_string(words: list[str]) -> list[str]:
    """The API takes one string. How the real CLI quotes is unknown, so this assumes the worst: not at all."""
    try:
        return shlex.split(_bounded(" ".join(words)))
    except ValueError as error:
        raise Refusal(f"failed to submit: invalid command: {error}") from None


def _bounded(value: str) -> str:
    if len(value) > LONGEST_VALUE:
        raise Refusal(f"failed to submit: maximum string length is {LONGEST_VALUE}")
    return value


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise Refusal(f"value ({text}) does not contain `=` sign")
    return name, _bounded(value)


def _variable(text: str) -> dict:
    name, value = _pair(text)
    return {"name": name, "value": value}


def _secret(text: str) -> dict:
    variable, source = _pair(text)
    parts = _attributes("env-secret", f"name={source}", required={"name", "key"})
    return from_secret(variable, parts["name"], parts["key"])


def _host_path(text: str) -> Mount:
    parts = _attributes("host-path", text, required={"path", "mount"}, optional={"readwrite", "mount-propagation"})
    return Mount({"hostPath": {"path": parts["path"]}}, parts["mount"], read_only="readwrite" not in parts)


def _claim(text: str) -> Mount:
    parts = _attributes("existing-pvc", text, required={"claimname", "path"})
    return Mount({"persistentVolumeClaim": {"claimName": parts["claimname"]}}, parts["path"])


def _attributes(flag: str, text: str, required: set[str], optional: set[str] = frozenset()) -> dict[str, str]:
    parts = dict(part.partition("=")[::2] for part in text.split(","))
    if unknown := parts.keys() - required - optional:
        raise Refusal(f"Invalid flags: {flag}: unknown attribute {min(unknown)}")
    if missing := [key for key in sorted(required) if not parts.get(key)]:
        raise Refusal(f"Invalid flags: {flag}: missing attribute {missing[0]}")
    return parts
