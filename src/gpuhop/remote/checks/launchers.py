"""This module finds the launchers that a command runs, and checks that they keep to the task's GPUs and nodes."""

import os
import re
from typing import Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from . import shell_commands
from .command_text import COMMAND
from .findings import ERROR, WARNING, Finding

ACCELERATE, DEEPSPEED, SRUN, TORCHRUN = "accelerate", "deepspeed", "srun", "torchrun"

# Each launcher's name, by the name of its program or of its module.
_NAMES = {
    "accelerate-launch": ACCELERATE,
    "accelerate.commands.launch": ACCELERATE,
    "deepspeed": DEEPSPEED,
    "deepspeed.launcher.runner": DEEPSPEED,
    "srun": SRUN,
    "torchrun": TORCHRUN,
    "torch.distributed.launch": TORCHRUN,
    "torch.distributed.run": TORCHRUN,
}
_ANY_NAME = re.compile(r"accelerate|deepspeed|srun|torchrun|torch\.distributed")
_WITHOUT_VALUE = re.compile(
    r"-[mq]|--(module|no_\w+|use_\w+|cpu|tpu|multi_gpu|standalone|debug|quiet|same_network|force_multi|save_pid"
    r"|bind_cores_to_rank|enable_cpu_affinity|run_path)"
)
_GPU_OPTIONS = {
    DEEPSPEED: ("--num_gpus", "--num_accelerators", "--include", "-i", "--exclude", "-e", "--num_nodes"),
    ACCELERATE: ("--gpu_ids",),
}


class Call(NamedTuple):
    """This is one place where a command runs a launcher."""

    launcher: str
    options: Dict[str, str]  # The launcher's own, with `_` for the `-` within their names.
    where: str  # COMMAND, or a script's name.
    argument: Optional[int] = None  # The argument of the command in which the launcher's name ends, if one does.
    offset: Optional[int] = None  # Where within that argument, if it is a line for a shell.


def find(argv: Sequence[str], texts: Mapping[str, str]) -> List[Call]:
    """Return the calls in a command and in its scripts, whose `texts` are from `command_text.of_shell`."""
    calls = list(_in_command(argv)) if _ANY_NAME.search(texts[COMMAND]) else []
    for where, text in texts.items():
        if where != COMMAND and _ANY_NAME.search(text):
            calls += [call._replace(offset=None) for call in _in_shell_text(text, where)]
    return calls


def _in_command(argv: Sequence[str]) -> Iterator[Call]:
    program = shell_commands.program_index(argv)
    if program is None:
        return
    line, found = shell_commands.line_index(argv, program), _launcher_at(argv, program)
    if line is not None:
        for call in _in_shell_text(argv[line], COMMAND):
            yield call if call.offset is None else call._replace(argument=line)
    elif found:
        launcher, last = found
        yield Call(launcher, _options(argv[last + 1 :]), COMMAND, last)


def _in_shell_text(text: str, where: str) -> Iterator[Call]:
    for words in shell_commands.split(text):
        for call in _in_command([word.text for word in words]):
            is_direct = call.argument is not None and call.offset is None
            offset = words[call.argument or 0].end if is_direct else None
            yield call._replace(where=where, argument=None, offset=offset)


def _launcher_at(words: Sequence[str], program: int) -> Optional[Tuple[str, int]]:
    """Return the launcher that the program is, if any, and the index of the last word of its name."""
    name = os.path.basename(words[program])
    if name == "accelerate" and list(words[program + 1 : program + 2]) == ["launch"]:
        return ACCELERATE, program + 1
    if re.fullmatch(r"python[\d.]*", name):
        for index in range(program + 1, len(words) - 1):
            if words[index] == "-m" and words[index + 1] in _NAMES:
                return _NAMES[words[index + 1]], index + 1
            if not re.fullmatch(r"-[uBOsI]+", words[index]):
                break
    return (_NAMES[name], program) if name in _NAMES else None


def _options(words: Sequence[str]) -> Dict[str, str]:
    """Return the options that come before a launcher's script."""
    options: Dict[str, str] = {}
    awaits_value = None
    for word in words:
        if word.startswith("-"):
            typed, equals, value = word.partition("=")
            name = typed[:2] + typed[2:].replace("-", "_")
            options[name] = value.strip("'\"")
            awaits_value = None if equals or _WITHOUT_VALUE.fullmatch(name) else name
        elif awaits_value and not word.endswith(".py"):
            options[awaits_value], awaits_value = word, None
        elif word.startswith("$") and not word.endswith(".py"):  # It may stand for any options.
            options["$"] = word
        else:
            break
    return options


def chosen_gpus(calls: Sequence[Call], own: Optional[List[str]]) -> Optional[Finding]:
    """Return an error if a launcher's option would put the task on other GPUs than its `own`.

    None stands for GPUs that differ from task to task.
    """
    for call in calls:
        for flag in _GPU_OPTIONS.get(call.launcher, ()):
            value = call.options.get(flag)
            if flag == "--num_nodes" and call.options.keys() & {"--num_gpus", "--hostfile", "-H"}:
                continue  # By itself it clashes with CUDA_VISIBLE_DEVICES.
            if value and value != "all" and "CUDA_VISIBLE_DEVICES" not in value and not _stays_on(own, flag, value):
                what = (
                    f"`{call.launcher} {flag} {value}` chooses GPUs by itself, and would leave the task's own. "
                    f"Remove {flag}: {call.launcher} then uses just the task's GPUs, whose number is set by -g, or in "
                    "a sweep by --gpus-per-task"
                )
                return Finding(call.where, ERROR, "fixed-gpu", what)
    return None


def _stays_on(own: Optional[List[str]], flag: str, value: str) -> bool:
    """Tell whether the GPUs that an option chooses are known to be among those."""
    if own is None or flag in ("--exclude", "-e", "--num_nodes"):
        return False
    if flag.startswith("--num_"):
        count = int(value) if value.isdigit() else len(own)
        return all(str(number) in own for number in range(count))
    return set(value.rpartition(":")[2].split(",")).issubset(own)


def deepspeed_without_numbers(calls: Sequence[Call]) -> Optional[Finding]:
    """Return the error for any call of DeepSpeed's launcher, for a task whose GPUs have no numbers."""
    what = (
        "the deepspeed launcher takes GPUs only by number, and with --mps or MIG they go by UUID. "
        "Start the same script with torchrun instead"
    )
    return next((Finding(call.where, ERROR, "fixed-gpu", what) for call in calls if call.launcher == DEEPSPEED), None)


def separate_nodes(calls: Sequence[Call], texts: Mapping[str, str]) -> List[Finding]:
    """Return the findings for launchers that would train on each node of a run separately."""
    found = []
    for call in calls:
        options = call.options
        if call.launcher == DEEPSPEED and not options.keys() & {"--hostfile", "-H", "--node_rank"}:
            what = "deepspeed would train on each node separately. Start the same script with torchrun instead"
            found.append(Finding(call.where, ERROR, "separate-nodes", what))
        elif call.launcher == ACCELERATE and call.argument is None and "--machine_rank" not in options:
            found.append(_accelerate_alone(call.where, WARNING if "$" in options else ERROR))
        elif call.launcher == TORCHRUN and ("--standalone" in options or options.get("--nnodes") == "1"):
            flag = "--standalone" if "--standalone" in options else "--nnodes 1"
            what = f"with {flag}, torchrun trains on each node separately. Remove it to train as one group"
            found.append(Finding(call.where, WARNING, "separate-nodes", what))
    if not any(call.launcher == ACCELERATE for call in calls):  # It may be started in a way that was not followed.
        unclear = (where for where, text in texts.items() if "accelerate launch" in text and "machine_rank" not in text)
        found += [_accelerate_alone(where, WARNING) for where in unclear]
    return found


def repeated_steps(calls: Sequence[Call]) -> List[Finding]:
    """Return the findings for an `srun` in a command that gpuhop itself starts on every node, or as ranks."""
    what = "gpuhop starts this on every node or rank, and each would start the whole step again. Remove `srun`"
    found = []
    for call in (call for call in calls if call.launcher == SRUN):
        # Within a shell's text, only one node may get as far as the call.
        is_leading = call.argument is not None and call.offset is None
        found.append(Finding(call.where, ERROR if is_leading else WARNING, "separate-nodes", what))
    return found


def _accelerate_alone(where: str, severity: str) -> Finding:
    what = (
        "gpuhop cannot tell this `accelerate launch` of the other nodes. Run it as the job's own command, start the "
        "same script with torchrun, or add: --multi_gpu --num_machines $PET_NNODES --machine_rank $NODE_RANK "
        "--num_processes $((PET_NNODES * PET_NPROC_PER_NODE)) --main_process_ip $MASTER_ADDR "
        "--main_process_port $MASTER_PORT"
    )
    return Finding(where, severity, "separate-nodes", what)
