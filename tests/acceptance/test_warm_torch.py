"""Warm tasks beside cold ones, with the real PyTorch."""

import json
import sys

import pytest

pytestmark = pytest.mark.acceptance

SCRIPT = """
import json, os, sys
import numpy, torch
from torch.utils.data import DataLoader, TensorDataset

unseeded = [torch.rand(1).item(), numpy.random.rand()]
torch.manual_seed(int(sys.argv[1])); numpy.random.seed(int(sys.argv[1]))
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
for (batch,) in DataLoader(TensorDataset(torch.randn(16, 8)), batch_size=4, shuffle=True, num_workers=2):
    model(batch).sum().backward()
    optimizer.step()
threaded = torch.ones(1 << 20).sum().item()
same = [model.weight.sum().item(), numpy.random.rand(), threaded, torch.get_num_threads(), os.environ["CUDA_VISIBLE_DEVICES"]]
json.dump({"unseeded": unseeded, "same": same, "forked": "_gpuhop" in sys.modules}, open(os.environ["GPUHOP_OUT"] + "/result", "w"))
"""


def test_seeded_results_threads_and_data_loaders_are_as_cold_and_unseeded_streams_differ(hop):
    hop.gpus(1)
    hop.write("t.py", SCRIPT)
    lines = [f"OMP_NUM_THREADS={threads} {sys.executable} t.py {seed}" for seed, threads in ((0, 2), (1, 1))]

    def sweep(*options):
        done = hop("sweep", "--per-gpu", 2, *options, "-f", "-", input="\n".join(lines))
        assert "--warm" not in done.stderr
        return [
            json.loads(path.read_text())
            for path in sorted(hop.cwd.glob(f"gpuhop-out/{hop.status()['id']}/out/*/result"))
        ]

    cold, warm = sweep(), sweep("--warm")
    assert [each["same"] for each in warm] == [each["same"] for each in cold]
    assert [each["forked"] for each in cold + warm] == [False, False, True, True]
    assert len({number for each in warm for number in each["unseeded"]}) == 4


def test_an_import_that_computes_with_threads_runs_cold(hop):
    hop.write("computes.py", "import torch\ntorch.set_num_threads(2)\ntorch.ones(1 << 20).add_(1)")
    hop.write("t.py", "import computes, torch\nprint(torch.ones(1 << 20).sum().item())")
    done = hop("sweep", "--warm", "--preload", "computes", "-p", "n=0", "--", "python", "t.py", "{n}")
    assert ("OpenMP's threads" in done.stderr, hop.outputs()) == (True, [["1048576.0"]])
