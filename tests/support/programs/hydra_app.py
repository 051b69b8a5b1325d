"""An ordinary Hydra program. It fails for x=13, and exits by itself for x=7."""

import json
import logging
import os
import sys
import time
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    logging.getLogger(__name__).info("x is %s", config.x)
    time.sleep(config.seconds)
    if config.x == 13 and not os.environ.get("MENDED"):
        raise ValueError("x is unlucky")
    seen = {
        "x": config.x,
        "depth": config.model.depth,
        "job": os.environ["GPUHOP_JOB"],
        "data": Path(hydra.utils.to_absolute_path("data.txt")).read_text(),
        "composed": hydra.compose("config", ["model=large"]).model.depth,
    }
    Path(HydraConfig.get().runtime.output_dir, "seen.json").write_text(json.dumps(seen))
    print(f"val_loss={(config.x - 2) ** 2}")
    if config.x == 7:
        sys.exit(0)
    return (config.x - 2) ** 2


if __name__ == "__main__":
    main()
