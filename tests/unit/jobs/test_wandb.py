"""A W&B sweep file becomes options and tasks."""

import math
import statistics

import pytest

from gpuhop.jobs.create import sources
from gpuhop.jobs.create.wandb import sweep_file
from gpuhop.remote.system.errors import GpuhopError

RANDOM = "program: t.py\nmethod: random\nrun_cap: 600\n"
GRID = "program: t.py\nmethod: grid\n"
ONE = "parameters: {x: {values: [1, 2]}}\n"
METRIC = "metric: {name: acc, goal: maximize}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **flags):
        (tmp_path / "sweep.yaml").write_text(text)
        read.warnings = []
        found = sweep_file.read({"wandb": str(tmp_path / "sweep.yaml"), **flags}, read.warnings.append)
        return found, sources.first_tasks(found.source, 1000)

    return read


@pytest.mark.parametrize(
    ("macro", "arguments"),
    [
        ("args", ["--lr=0.0001", "--on=True", "--off=False", "--opt={'name': '1'}"]),
        ("args_no_hyphens", ["lr=0.0001", "on=True", "off=False", "opt={'name': '1'}"]),
        ("args_no_equals", ["--lr", "0.0001", "--on", "True", "--off", "False", "--opt", "{'name': '1'}"]),
        ("args_no_boolean_flags", ["--lr=0.0001", "--on", "--opt={'name': '1'}"]),
        ("args_append_hydra", ["+lr=0.0001", "+on=True", "+off=False", "+opt={'name': '1'}"]),
        ("args_override_hydra", ["++lr=0.0001", "++on=True", "++off=False", "++opt={'name': '1'}"]),
        ("args_json", ['{"lr": 0.0001, "on": true, "off": false, "opt": {"name": "1"}}']),
    ],
)
def test_macros(read, macro, arguments):
    parameters = (
        "{lr: {value: 1e-4}, 'on': {value: true}, 'off': {value: false}, opt: {parameters: {name: {value: '1'}}}}"
    )
    _, (task,) = read(f"{GRID}parameters: {parameters}\ncommand: ['${{env}}', python3, '${{program}}', '${{{macro}}}']")
    assert task.argv == ["python3", "t.py", *arguments]


@pytest.mark.parametrize(
    ("entry", "transform", "quartiles"),
    [
        ("{min: 0.0, max: 4}", float, [1, 2, 3]),
        ("{distribution: log_uniform, min: -4, max: 0}", math.log, [-3, -2, -1]),
        ("{distribution: log_uniform_values, min: 1e-4, max: 1}", math.log10, [-3, -2, -1]),
        ("{distribution: inv_log_uniform, min: 0, max: 4}", math.log, [-3, -2, -1]),
        ("{distribution: inv_log_uniform_values, min: 1e-4, max: 1}", math.log10, [-3, -2, -1]),
        ("{distribution: normal, mu: 5}", float, [4.33, 5, 5.67]),
        ("{distribution: log_normal, mu: 2}", math.log, [1.33, 2, 2.67]),
        ("{distribution: beta, a: 2}", lambda x: 4 * x * x, [1, 2, 3]),
    ],
)
def test_distributions(read, entry, transform, quartiles):
    _, tasks = read(f"{RANDOM}parameters: {{x: {entry}}}", **{"sample-seed": 1})
    assert statistics.quantiles(transform(float(task.parameters["x"])) for task in tasks) == pytest.approx(
        quartiles, abs=0.3
    )


@pytest.mark.parametrize(
    ("head", "entry", "values"),
    [
        (RANDOM, "{min: 1, max: 3}", ["1", "2", "3"]),
        (RANDOM, "{distribution: q_log_uniform_values, min: 8, max: 32, q: 8}", ["16", "24", "32", "8"]),
        (RANDOM, "{distribution: q_uniform, min: 0, max: 0.3, q: 0.1}", ["0.0", "0.1", "0.2", "0.3"]),
        (RANDOM, "{values: [a, b, c], probabilities: [0.5, 0, 0.5]}", ["a", "c"]),
        (GRID, "{min: 1, max: 3}", ["1", "2", "3"]),
        (GRID, "{distribution: q_uniform, min: 0, max: 0.3, q: 0.1}", ["0.0", "0.1", "0.2"]),
        (GRID + "run_cap: 2\n", "{values: [[1, 2], 2024-01-01, 3]}", ["2024-01-01", "[1, 2]"]),
    ],
)
def test_discrete_values(read, head, entry, values):
    _, tasks = read(f"{head}parameters: {{x: {entry}}}", **({"sample-seed": 1} if head == RANDOM else {}))
    assert sorted({task.parameters["x"] for task in tasks}) == values


def test_the_method_the_metric_and_hyperband_become_options(read):
    bayes = RANDOM.replace("random", "bayes") + ONE + METRIC
    found, _ = read(bayes + "name: My sweep v1.2\nearly_terminate: {type: hyperband, max_iter: 27, s: 2}")
    chosen = {name: found.options[name] for name in ("sampler", "maximize", "prune", "name")}
    assert (chosen, found.rungs) == (
        {"sampler": "tpe", "maximize": "acc", "prune": "asha:3:3", "name": "My-sweep-v1.2"},
        [3, 9],
    )
    assert "becomes Optuna's TPE" in " ".join(read.warnings)
    found, tasks = read(bayes + "early_terminate: {type: hyperband, min_iter: 2, eta: 4}", minimize="loss", samples=3)
    assert (found.options["prune"], found.rungs, "maximize" in found.options, len(tasks)) == ("asha:2:4", [], False, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRID + ONE + "metric: {name: a, target: 0.9}", "`target` in `metric`"),
        (GRID + ONE + "scheduler: {job: x}", "`scheduler`"),
        (GRID + ONE + METRIC + "early_terminate: {type: hyperband, min_iter: 1, strict: false}", "strict"),
        (GRID + ONE + "early_terminate: {type: hyperband, min_iter: 1}", "`metric` is missing"),
        (GRID + ONE + "command: ['${args_yaml}']", "args_yaml"),
        (GRID + "parameters: {x: {min: 0.1, max: 1}}", "parameters.x: a grid takes only"),
        (RANDOM + "parameters: {x: {min: 0, max: 1, step: 2}}", "`step`"),
        (RANDOM + "parameters: {x: {min: low, max: 1}}", "must be a number"),
        (RANDOM + "parameters: {x: 3}", "needs `value`"),
        ("program: t.py\nmethod: random\n" + ONE, "never end"),
        ("method: grid\n" + ONE, "`program` is missing"),
        ("method: custom\n" + ONE, "custom is not supported"),
        ("", "must be a mapping"),
        ("a: [", "not valid YAML"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, text, message):
    with pytest.raises(GpuhopError, match=message):
        read(text)
