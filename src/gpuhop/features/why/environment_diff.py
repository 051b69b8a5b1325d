"""These functions parse, print and compare environments, using the field names of `torch.utils.collect_env`."""

import re
from typing import NamedTuple

from ...remote.diagnosis.lines import without_escapes
from ...remote.system.files import Json

# What matters most comes first. Packages follow the last of these, and then every other field.
_KEY_FIELDS = (
    "PyTorch version",
    "CUDA used to build PyTorch",
    "ROCM used to build PyTorch",
    "Is CUDA available",
    "Nvidia driver version",
    "GPU models and configuration",
    "Python version",
    "CUDA runtime version",
    "cuDNN version",
    "Image",
    "Commit",
)
_CORE_PACKAGE = re.compile(r"torch|triton|nvidia|cuda|cudnn|nccl|numpy|jax|tensorflow|flash|xformers|transformers")
_IN_TORCH_REPORTS = re.compile(r"torch|numpy|triton|nvidia|nccl")
_NO_VALUE = ("", "N/A", "Could not collect", "No CUDA", "None")
_HEADINGS = {
    "CPU": "cpu",
    "CPU Info": "cpu",
    "Versions of relevant libraries": "packages",
    "Packages": "packages",
    "Variables": "variables",
    "Environment Variables": "variables",
}
_MULTILINE_FIELDS = ("GPU models and configuration", "cuDNN version")


class Environment(NamedTuple):
    """An `Environment` is the software and hardware of a machine, as four sections of named values."""

    fields: dict[str, str | None]
    packages: dict[str, str | None]
    variables: dict[str, str | None]
    cpu: dict[str, str | None]
    lists_all_packages: bool = True  # False for PyTorch's report, which lists only some packages.


def from_probe(probe: Json, image: str | None = None, source: Json | None = None) -> Environment:
    """Build an environment from the JSON of an environment probe, the image's name and the code's git commit."""
    torch = probe.get("torch") or {}
    commit = None
    if source:
        commit = source["commit"] + (" with edits" if source["has_edits"] else "")
    fields: Json = {
        "PyTorch version": torch.get("version"),
        "CUDA used to build PyTorch": torch.get("cuda"),
        "ROCM used to build PyTorch": torch.get("hip"),
        "OS": probe.get("os"),
        "Kernel": probe.get("kernel"),
        "Libc version": (probe.get("libc") or "").replace(" ", "-") or None,
        "Python version": probe.get("python"),
        "Python path": probe.get("executable"),
        "GPU models and configuration": _count_gpus([name for name, _ in probe.get("gpus", [])]),
        "Nvidia driver version": probe.get("driver"),
        "Image": image,
        "Commit": commit,
    }
    packages = dict(sorted(probe.get("packages", {}).items()))
    return Environment(fields, packages, dict(sorted(probe.get("variables", {}).items())), probe.get("cpu", {}))


def render(environment: Environment) -> list[str]:
    """Return the lines of a report, which `parse` can read back."""
    lines = [f"{name}: {value or 'N/A'}" for name, value in environment.fields.items()]
    lines += ["", "CPU:", *(f"{name}: {value or 'N/A'}" for name, value in environment.cpu.items())]
    lines += ["", "Variables:", *(f"{name}={value}" for name, value in environment.variables.items())]
    return [*lines, "", "Packages:", *(f"[pip3] {name}=={version}" for name, version in environment.packages.items())]


def parse(text: str) -> Environment | None:
    """Parse a report of `gpuhop env` or `torch.utils.collect_env`, or return None if the text holds none.

    The report may have been quoted, indented, truncated, or pasted among other text.
    """
    lines = [re.sub(r"^[>\s]+", "", line).strip() for line in without_escapes(text).replace("\xa0", " ").splitlines()]
    found = Environment({}, {}, {}, {}, lists_all_packages="Packages:" in lines)
    section, open_field = "fields", None
    conda: dict[str, str | None] = {}
    for line in filter(None, lines):
        name, value = (part.strip() for part in line.partition(":")[::2])
        if package := re.match(r"\[(pip3?|conda|uv)\]\s+([\w.-]+)(?:==|\s+\(?)(\d[^\s)]*)", line):
            packages = conda if package[1] == "conda" else found.packages
            packages[re.sub(r"[_.]+", "-", package[2]).lower()] = package[3]
        elif name in _HEADINGS:
            section = _HEADINGS[name]
        elif section != "cpu" and (variable := re.fullmatch(r"([A-Z][A-Z0-9_]+)=(.*)", line)):
            found.variables[variable[1]] = variable[2]
        elif section == "cpu" and name not in _KEY_FIELDS and not name.endswith(("version", "Version")):
            if pair := re.match(r"([^:=]+)[:=](.*)", line):
                found.cpu[pair[1].strip()] = _value(pair[2].strip())
        elif open_field and (
            re.match(r"GPU \d+:|/|[A-Z]:\\", line) or (":" not in line and open_field == _MULTILINE_FIELDS[0])
        ):
            found.fields[open_field] = "\n".join(filter(None, [found.fields[open_field], line]))
        elif (
            re.fullmatch(r"[A-Za-z][\w ./-]{1,40}", name)
            and ":" in line
            and (found.fields or name in (*_KEY_FIELDS, "OS"))
        ):
            found.fields[name] = _value(value)
            open_field = name if name in _MULTILINE_FIELDS else None
    if not found.fields.keys() & set(_KEY_FIELDS) and not found.packages:
        return None
    return found._replace(
        fields={name: _normalise_field(name, value) for name, value in found.fields.items()},
        packages={**conda, **found.packages},
    )


def differences(a: Environment, b: Environment, with_cpu: bool) -> list[Json]:
    """Return a row for each value that differs between two environments, the most important first.

    A value that only one of the two kinds of report includes does not count as a difference.
    """
    are_alike = a.lists_all_packages == b.lists_all_packages
    fields = _differing(a.fields, b.fields, only_shared=True)
    packages = _differing(a.packages, b.packages, only_shared=not (a.packages and b.packages))
    if not are_alike:
        partial = b if a.lists_all_packages else a
        packages = [row for row in packages if row["key"] in partial.packages or _IN_TORCH_REPORTS.search(row["key"])]
    packages = [
        row for row in packages if row["a"] is None or row["b"] is None or not _is_same_release(row["a"], row["b"])
    ]
    first = sorted((row for row in fields if row["key"] in _KEY_FIELDS), key=lambda row: _KEY_FIELDS.index(row["key"]))
    core = [row for row in packages if _CORE_PACKAGE.search(row["key"])]
    core.sort(key=lambda row: (row["a"] is None or row["b"] is None, row["key"].startswith("nvidia")))
    variables = _differing(a.variables, b.variables, only_shared=not are_alike)
    rest = [row for row in [*packages, *fields] if row not in core and row not in first]
    cpu = _differing(a.cpu, b.cpu, only_shared=not are_alike) if with_cpu else []
    return [*first, *core, *variables, *rest, *({**row, "key": f"CPU: {row['key']}"} for row in cpu)]


def _differing(a: dict[str, str | None], b: dict[str, str | None], only_shared: bool) -> list[Json]:
    keys = [key for key in {**a, **b} if not only_shared or (key in a and key in b)]
    return [{"key": key, "a": a.get(key), "b": b.get(key)} for key in keys if a.get(key) != b.get(key)]


def _is_same_release(a: str, b: str) -> bool:
    """Tell whether two versions differ only by a suffix such as +cu128, which pip may leave out."""
    return a == b.partition("+")[0] or b == a.partition("+")[0]


def _value(text: str) -> str | None:
    """Normalise a value of a report: placeholders become None, and Yes and No become True and False."""
    return None if text in _NO_VALUE else {"Yes": "True", "No": "False"}.get(text, text)


def _normalise_field(name: str, value: str | None) -> str | None:
    """Reduce a field's value to a form that both kinds of report share."""
    if value and name == "Python version":
        return value.split()[0]
    if value and name == _MULTILINE_FIELDS[0]:
        return _count_gpus([re.sub(r"^GPU \d+: *", "", line) for line in value.splitlines() if "MIG " not in line])
    if value and name == _MULTILINE_FIELDS[1]:
        return ", ".join(sorted(set(re.findall(r"libcudnn\w*\.so\.([\d.]+)", value)))) or " ".join(value.split())
    return value


def _count_gpus(names: list[str]) -> str | None:
    """Return text such as "2 x H100, A100", or None if there are no GPUs."""
    groups = []
    for name in dict.fromkeys(names):
        count = names.count(name)
        groups.append(f"{count} x {name}" if count > 1 else name)
    return ", ".join(groups) or None
