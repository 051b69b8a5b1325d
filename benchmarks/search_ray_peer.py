"""Run the samples in a JSON file with Ray Tune's ASHA. The second argument says whether it may reuse its processes."""

import json
import os
import sys
from pathlib import Path

import ray
from ray import tune

import search_model


def trial(config):
    sample = config["sample"]

    def report(epoch, loss, accuracy):
        tune.report({"val_acc": accuracy})

    search_model.train(float(sample["lr"]), int(sample["width"]), float(sample["decay"]), report)


if __name__ == "__main__":
    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", num_cpus=len(os.sched_getaffinity(0)))
    scheduler = tune.schedulers.ASHAScheduler(max_t=search_model.EPOCHS, grace_period=1, reduction_factor=3)
    results = tune.Tuner(
        trial,
        param_space={"sample": tune.grid_search(json.loads(Path(sys.argv[1]).read_text()))},
        tune_config=tune.TuneConfig(
            metric="val_acc", mode="max", scheduler=scheduler, reuse_actors=sys.argv[2] == "reuse"
        ),
        run_config=tune.RunConfig(storage_path=os.path.abspath("ray"), verbose=0),
    ).fit()
    assert not results.errors
