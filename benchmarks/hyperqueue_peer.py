"""Run a file's lines on 4 slots through HyperQueue's Python package, with its embedded server and a log each.

The server listens on every interface, so `local.py` runs this in a network namespace of its own.
"""

import sys
import tempfile
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

with tempfile.TemporaryDirectory() as folder, LocalCluster(server_dir=folder) as cluster:
    cluster.start_worker(WorkerConfig(cores=4))
    job = Job()
    for number, line in enumerate(Path(sys.argv[1]).read_text().splitlines()):
        job.program(["bash", "-c", line], stdout=f"{folder}/{number}.log", stderr=None)
    client = cluster.client()
    client.wait_for_jobs([client.submit(job)])
