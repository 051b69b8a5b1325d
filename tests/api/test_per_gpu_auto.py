"""`per_gpu="auto"` for calls, whose workers keep their memory between one and the next."""

import pytest

import hydra_project
import pretend_gpu
from pretend_gpu import PROGRAM, events

pytestmark = pytest.mark.runner

CALLS = f"""
import os, sys
sys.path.append({str(PROGRAM.parent)!r})
def train(megabytes, seconds=0.1):
    import pretend_gpu_task as task
    task.gpu = getattr(task, "gpu", None) or task.PretendGpu()
    return os.getpid(), task.compute(task.gpu, seconds=seconds, megabytes=megabytes)
"""


def program(hop, readings, text, gpus=1):
    pretend_gpu.install(hop, readings, gpus)
    hop.write(PROGRAM.name, PROGRAM.read_text())
    return hop.python(CALLS + text).stdout


def test_an_executor_adds_workers_only_as_the_number_rises(hop):
    text = """
with gpuhop.Executor(per_gpu="auto") as pool:
    results = []
    while max((most for _, most in results), default=0) < 2:
        results += pool.map(train, [1000] * 12)
print(len({pid for pid, _ in results}))
"""
    workers = int(program(hop, "nvml", text))
    assert 2 <= workers <= max(each["number"] for each in events(hop, "packing"))


@pytest.mark.slow
def test_a_call_gets_the_memory_that_idle_workers_have_kept(hop):
    text = """
with gpuhop.Executor(per_gpu="auto") as pool:
    while max(most for _, most in pool.map(train, [20000] * 12)) < 2:
        pass
    print(pool.submit(train, 79000).result()[1])
    print(type(pool.submit(train, 90000).exception()).__name__)
"""
    assert program(hop, "nothing", text).split() == ["1", "RuntimeError"]
    assert any("crowded" in each for each in events(hop, "ended"))


@pytest.mark.slow
def test_a_full_gpu_does_not_cost_another_its_workers(hop):
    text = """
with gpuhop.Executor(per_gpu="auto") as pool:
    while max(most for _, most in pool.map(train, [4000] * 24)) < 2:
        pass
    hungry = pool.submit(train, 75000, 300)
    print(len({pid for pid, _ in pool.map(train, [4000] * 60)}))
    pool.job.cancel()
"""
    assert int(program(hop, "nvml", text, gpus=2)) < 30


@pytest.mark.slow
def test_no_call_of_a_map_fails_for_its_neighbours(hop):
    assert program(hop, "nothing", 'print(len(list(gpuhop.map(train, [45000] * 20, per_gpu="auto"))))') == "20\n"
    assert max(each["number"] for each in events(hop, "packing")) > 1


@pytest.mark.frameworks
def test_hydras_launcher_takes_it(hop):
    hop.gpus(1)
    hydra_project.add_to(hop)
    hydra_project.run(hop, "hydra.launcher.per_gpu=auto", "x=1,2,3")
    assert (len(hydra_project.seen(hop)), events(hop, "packing")[0]["number"]) == (3, 1)
