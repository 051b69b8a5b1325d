"""Tune a learning rate with Optuna's ask and tell. The argument is the target: python executor.py stat"""

import concurrent.futures
import math
import sys
import time

import optuna

import gpuhop

TRIALS, AT_ONCE = 24, 2


def train(lr):
    time.sleep(0.2)
    return (math.log10(lr) + 3) ** 2


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study()
with gpuhop.Executor(on=sys.argv[1] if len(sys.argv) > 1 else None, slots=AT_ONCE) as pool:
    running = {}
    while running or len(study.trials) < TRIALS:
        while len(running) < AT_ONCE and len(study.trials) < TRIALS:
            trial = study.ask()
            running[pool.submit(train, trial.suggest_float("lr", 1e-5, 1e-1, log=True))] = trial
        done, _ = concurrent.futures.wait(running, return_when="FIRST_COMPLETED")
        for future in done:
            trial = running.pop(future)
            study.tell(trial, future.result())
            print(f"trial {trial.number}: lr={trial.params['lr']:.2g} loss={future.result():.3f}")
print("best:", study.best_params)
