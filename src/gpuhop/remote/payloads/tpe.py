"""This helper has Optuna's TPE propose a sample for each request. Both are lines on the standard streams.

It keeps no state, since each request has all the trials so far.
"""

import importlib
import os
import signal
import sys
import warnings
from typing import Any

from ..system import wire
from ..system.files import Json


def main() -> None:
    # A scheduler may signal every process of a job. This one ends with its input.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    warnings.simplefilter("ignore")
    optuna = importlib.import_module("optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for line in sys.stdin.buffer:
        answers.write(wire.to_line(_propose(optuna, wire.from_line(line[len(wire.MARK) :]))))
        answers.flush()


def _propose(optuna: Any, request: Json) -> Json:
    """Return a number for each parameter. That of a choice is its index."""
    space = {name: _distribution(optuna.distributions, each) for name, each in request["space"].items()}
    # With a constant liar, it keeps away from the samples that are still running.
    sampler = optuna.samplers.TPESampler(seed=request["seed"], constant_liar=True)
    study = optuna.create_study(sampler=sampler, direction=request["direction"])
    for trial in request["trials"]:
        created = optuna.trial.create_trial(
            state=optuna.trial.TrialState[trial["state"]],
            value=trial["value"],
            params=trial["parameters"],
            distributions=space,
            intermediate_values=dict(trial["rungs"]),
        )
        study.add_trial(created)
    return dict(study.ask(space).params)


def _distribution(distributions: Any, stored: Json) -> Any:
    if stored["kind"] == "choice":
        return distributions.CategoricalDistribution(list(range(len(stored["choices"]))))
    if stored["kind"] == "randint":
        return distributions.IntDistribution(int(stored["a"]), int(stored["b"]))
    return distributions.FloatDistribution(stored["a"], stored["b"], log=stored["kind"] == "loguniform")
