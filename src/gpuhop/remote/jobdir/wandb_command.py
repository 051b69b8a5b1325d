"""These functions give a task its parameters as W&B's agent would: through the command's macros, and in a file."""

import json
import os
import re
from typing import Any, Callable, List, Mapping, Sequence

from ..system import files
from ..system.files import Json

CONFIG_FILE = "wandb-config.yaml"  # In the task's output folder, for WANDB_SWEEP_PARAM_PATH.
JSON_FILE = "wandb-args.json"  # Beside it, for ${args_json_file}.

_FORMS = {
    "${args}": "--{}={}",
    "${args_no_hyphens}": "{}={}",
    "${args_append_hydra}": "+{}={}",
    "${args_override_hydra}": "++{}={}",
}
MACROS = (*_FORMS, "${args_no_equals}", "${args_no_boolean_flags}", "${args_json}")


def config(description: Json, parameters: Mapping[str, str]) -> Json:
    """Return the parameters with the types and the nesting that the sweep file gave them.

    `description` has, by parameter, the keys that lead to it as `paths`, and the `values` that each text stands for.
    """
    found: Json = {}
    for name, text in parameters.items():
        *groups, key = description["paths"][name]
        group = found
        for each in groups:
            group = group.setdefault(each, {})
        listed = description["values"].get(name, {})
        group[key] = listed[text] if text in listed else _typed(text)
    return found


def expand(template: Sequence[str], values: Json, fill: Callable[[List[str]], List[str]]) -> List[str]:
    """Return the command with the arguments that each macro stands for. Other words go through `fill`."""
    argv: List[str] = []
    for word in template:
        if word in _FORMS:
            argv += [_FORMS[word].format(name, value) for name, value in values.items()]
        elif word == "${args_no_equals}":
            argv += [part for name, value in values.items() for part in (f"--{name}", str(value))]
        elif word == "${args_no_boolean_flags}":
            kept = ((name, value) for name, value in values.items() if value is not False)
            argv += [f"--{name}" if value is True else f"--{name}={value}" for name, value in kept]
        elif word == "${args_json}":
            argv.append(json.dumps(values, ensure_ascii=False))
        else:
            argv += fill([word])
    return argv


def with_variables(argv: Sequence[str], env: Mapping[str, str]) -> List[str]:
    """Replace each `${envvar:NAME}` by the variable, or by its name if it is not set."""
    return [re.sub(r"\$\{envvar:(\w+)\}", lambda match: env.get(match[1], match[1]), word) for word in argv]


def write_files(out: str, values: Json) -> None:
    """Write a task's parameters into its output folder, from where `wandb.init` fills `wandb.config`."""
    entries = {name: {"value": value} for name, value in values.items()}
    files.write_atomically(f"{out}/{CONFIG_FILE}", os.fsencode(_as_yaml(entries) + "\n"), sync=False)
    files.write_atomically(f"{out}/{JSON_FILE}", os.fsencode(json.dumps(values, ensure_ascii=False)), sync=False)


def _typed(text: str) -> Any:
    """Return the value of a parameter that was drawn, or was given to `extend`."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _as_yaml(value: Any) -> str:
    """Return a value as JSON, but with floats that YAML 1.1 reads as such: it takes 1e-05 for a string."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(key)}: {_as_yaml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_yaml, value)) + "]"
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value)).replace("inf", ".inf").replace("nan", ".nan")
    return json.dumps(value, ensure_ascii=False)
