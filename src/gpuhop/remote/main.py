"""This is the command line of `runner.pyz`. A job keeps its own copy, so a later client must be able to run it.

runner.pyz FOLDER SUBMISSION SHARD [FLAG...]    Run a shard of a job
    --detach            in the background
    --former-is-dead    although a former start, on another host, cannot be seen to have ended
    --scheduler=NAME    as the script of a batch job. --slurm is --scheduler=slurm
    --inside=NAME       inside an allocation that the user got from that scheduler
    --pod               in a pod
runner.pyz pod FILE            Run as a pod's first process
runner.pyz agent [NODE]        Run as one node's agent. With NODE, all nodes share its input and output
runner.pyz python-env FOLDER IMAGE    Build a job's Python environment, and print the bash that activates it
runner.pyz sampler-python FOLDER IMAGE PYTHON    Print the path of a Python that has Optuna
runner.pyz setup-turn ROOT FOLDER PID  Hold the lock for a setup command that installs packages
runner.pyz usage               Read what the tasks use, for --per-gpu auto
runner.pyz own-gpus COMMAND...  Run Docker with the job's GPUs on this node
runner.pyz srun|scontrol ARG...  Stand for that command of Slurm's, in a batch script
runner.pyz door                Run as the attach server
runner.pyz knock SOCKET        Relay standard input and output to an attach socket
runner.pyz ssh-session FILE    Run a command for the job's own sshd
"""

import importlib
import sys

_COMMANDS = {
    "pod": (".pod.entrypoint", "main"),
    "agent": (".runner.agent.process", "main"),
    "python-env": (".python_env.activate", "main"),
    "sampler-python": (".python_env.sampler", "main"),
    "setup-turn": (".runner.setup_turn", "main"),
    "usage": (".runner.agent.usage_helper", "main"),
    "own-gpus": (".containers.own_gpus", "main"),
    "srun": (".batch_script.srun", "main"),
    "scontrol": (".batch_script.scontrol", "main"),
    "door": (".attach.server", "main"),
    "knock": (".attach.local_socket", "relay_lines"),
    "ssh-session": (".attach.sshd", "session"),
}


def main() -> None:
    """Run the subcommand that the arguments name, or else the coordinator. Only its module is imported."""
    if sys.argv[1] in _COMMANDS:
        (module, function), arguments = _COMMANDS[sys.argv[1]], sys.argv[2:]
    else:
        module, function, arguments = ".runner.coordinator.main", "main", sys.argv[1:]
    getattr(importlib.import_module(module, __package__), function)(*arguments)
