"""Score the checkpoint that `train.py` has left. `gpuhop run --from` puts it in this job's GPUHOP_OUT."""

import json
import os
from pathlib import Path

state = json.loads(Path(os.environ.get("GPUHOP_OUT", "."), "checkpoint.json").read_text())
print(f"epoch={state['epoch']} test_error={abs(state['slope'] - 3):.4g}")
