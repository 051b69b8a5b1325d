"""One sweep over real libraries gives the same results cold and warm, in any order."""

import json
import random

import pytest

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]

# An installed add-on that changes PyTorch's precision as it is imported, as tntorch does.
ADDON = "import torch\ntorch.set_default_dtype(torch.float64)"
REPORT = """
import json, os, sys
def report(same, unseeded):
    was_forked = "_gpuhop" in sys.modules
    print(json.dumps({"line": " ".join(sys.argv), "same": same, "unseeded": unseeded, "forked": was_forked}))
"""
SCRIPTS = {
    "model.py": """
import random, sys, numpy, torch
from report import report
unseeded = [random.random(), numpy.random.rand(), torch.rand(1).item()]
if sys.argv[1] == "addon":
    import addon
random.seed(1); numpy.random.seed(1); torch.manual_seed(1)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
model(torch.randn(2, 4)).sum().backward()
optimizer.step()
report([str(model.weight.dtype), model.weight.sum().item(), random.random(), numpy.random.rand()], unseeded)
""",
    "double.py": """
import torch, addon
from report import report
report([str(torch.ones(1).dtype)], [torch.rand(1).item()])
""",
    "data.py": """
import sys, faker, pandas, scipy.stats, sympy, sympy.core.random
from report import report
fake = faker.Faker()
unseeded = [fake.sha256(), sympy.core.random.random(), scipy.stats.norm.rvs(), pandas.Series(range(10**6)).sample(2).tolist()]
faker.Faker.seed(1); sympy.core.random.seed(1)
report([fake.sha256(), sympy.core.random.random(), str(sympy.factor("x**2 - 1"))], unseeded)
""",
    # Without a config folder that it can write to, Matplotlib makes a temporary one, and removes it at exit.
    "plot.py": """
import os, numpy, matplotlib
from report import report
open(matplotlib.get_configdir() + "/mine", "x").close()
report([matplotlib.rcParams["figure.dpi"]], [matplotlib.get_configdir(), numpy.random.rand()])
""",
    "seeded.py": """
import seeds, numpy, torch
from report import report
unseeded = [seeds.fresh.random(), seeds.fresh.spawn(1)[0].random(), seeds.legacy.normal()]
report([seeds.fixed.random(), numpy.random.rand(), torch.rand(1).item()], unseeded)
""",
}
SEEDS = """
import numpy, torch
fresh, fixed, legacy = numpy.random.default_rng(), numpy.random.default_rng(1 << 100), numpy.random.RandomState()
legacy.normal()
numpy.random.seed(3); torch.manual_seed(3)
"""
LINES = [
    *(f"python model.py {kind}" for kind in ("plain", "addon", "other")),
    "python double.py",
    *(f"python {script} {n}" for script in ("data.py", "plot.py", "seeded.py") for n in range(2)),
]


def test_a_sweep_gives_the_same_results_cold_and_warm_in_shuffled_orders(hop):
    for name, text in {
        **SCRIPTS,
        "report.py": REPORT,
        "../site-packages/addon.py": ADDON,
        "../site-packages/seeds.py": SEEDS,
    }.items():
        hop.write(name, text)
    hop.env.update(PYTHONPATH=str(hop.folder / "site-packages"), MPLCONFIGDIR="/proc/none", TMPDIR=str(hop.folder))

    def sweep(lines, *options):
        hop("sweep", "--slots", 1, *options, "-f", "-", input="\n".join(lines))
        results = [json.loads(lines[-1]) for lines in hop.outputs()]
        drawn = [json.dumps(value) for result in results for value in result["unseeded"]]
        assert len(set(drawn)) == len(drawn)
        assert {result["forked"] for result in results} == {bool(options)}
        return {result["line"]: result["same"] for result in results}

    cold = sweep(LINES)
    assert (cold["model.py plain"][0], cold["model.py addon"][0]) == ("torch.float32", "torch.float64")
    shuffled = random.Random(0).sample(LINES, len(LINES))
    for lines in (shuffled, shuffled[::-1]):
        assert sweep(lines, "--warm") == cold


def test_mapped_calls_draw_their_own_numbers_and_take_an_omegaconf_config(hop):
    done = hop.python("""
        import numpy, omegaconf, scipy.stats
        from numpy.random import rand
        from sympy.core.random import random
        normal = scipy.stats.norm()
        def draw(config):
            return rand(), random(), normal.rvs() * config.scale
        config = omegaconf.OmegaConf.create({"scale": 2})
        omegaconf.OmegaConf.set_struct(config, True)
        assert len({number for each in gpuhop.map(draw, [config] * 3) for number in each}) == 9
        def seeded(seed):
            numpy.random.seed(seed)
            return rand()
        assert list(gpuhop.map(seeded, [4])) == [seeded(4)]
    """)
    assert "warning" not in done.stderr
