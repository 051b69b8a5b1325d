"""The policy of `--per-gpu auto`, alone and in the seeded simulator."""

import math
import random
from dataclasses import replace

import pytest

from gpuhop.remote.jobdir.journal import Ledger
from gpuhop.remote.jobdir.packing import Limit, Packing
from gpuhop.remote.metrics.steps import Steps
from gpuhop.remote.packing import policy, throughput
from gpuhop.remote.packing.memory import Memory
from gpuhop.remote.packing.packer import Packer
from gpuhop.remote.packing.peaks import Peak, Peaks
from gpuhop.remote.packing.policy import Observation, Plan
from gpuhop.remote.packing.readings import DeviceReading, MemoryReading, NodeReading
from gpuhop.remote.packing.throughput import Comparison, Sample, Scatter
from gpuhop.ui.packing import describe
from packing_simulator import Simulation, Workload, every_task, loses, scales_to, slower_past

SEEN = Observation(now=100, seconds=1, waiting=200, most=48, most_because=Limit.SLOTS)


def search(curve, plan=None, seen=SEEN):
    """Each number that the policy tries on an exact curve, and the plan that it settles on."""
    plan, tried = plan or Plan(), []
    while plan.rests_until is None:
        comparison = Comparison(curve(plan.number) / curve(plan.best), 0.001, 8, 8)
        plan = policy.decide(plan, seen._replace(tasks=plan.number, has_whole_tasks=True, comparison=comparison))
        tried += [plan.number] * (plan.number != plan.best)
        assert len(tried) < 20
    return tried, plan


@pytest.mark.parametrize("peak", range(1, 41))
@pytest.mark.parametrize("shape", [scales_to, slower_past, lambda peak: slower_past(peak, loss=0.02)])
def test_the_search_ends_near_any_peak_and_knows_its_gain(shape, peak):
    curve = shape(peak)
    _, plan = search(curve)
    assert curve(plan.best) >= 0.85 * peak
    assert plan.best <= 1.6 * peak
    assert plan.gain == pytest.approx(curve(plan.best))


def test_a_curve_that_only_bends_is_followed_far():
    _, plan = search(lambda n: n / (1 + (n - 1) / 6))
    assert plan.best >= 24


@pytest.mark.parametrize("limit", [Limit.CPUS, Limit.GPU_MEMORY, Limit.HOST_MEMORY])
def test_no_trial_goes_past_what_there_is_room_for(limit):
    tried, plan = search(scales_to(40), seen=SEEN._replace(most=5, most_because=limit))
    assert (max(tried), plan.best, plan.limit) == (5, 5, limit)


def test_a_short_sweep_takes_small_steps():
    assert policy.decide(Plan(), SEEN._replace(tasks=1, waiting=15)).number == 2
    assert policy.decide(Plan(8, 8, too_few=7), SEEN._replace(tasks=8, waiting=8)).number == 10


def test_a_trial_goes_on_while_noise_could_explain_it_and_is_never_kept_on_a_bound():
    trial = Plan(number=4, best=2)
    assert policy.decide(trial, SEEN._replace(comparison=Comparison(1.3, 0.3, 4, 4))) == trial
    assert policy.decide(trial, SEEN._replace(comparison=Comparison(2.0, 0.01, 4, 4, True))) == trial
    assert policy.decide(trial, SEEN._replace(comparison=Comparison(0.8, 0.01, 4, 4, True))).number == 2


def test_it_looks_again_after_its_rest_or_when_progress_changes():
    _, plan = search(slower_past(3))
    seen = SEEN._replace(tasks=3, now=plan.rests_until - 1)
    assert policy.decide(plan, seen) == plan
    assert policy.decide(policy.decide(plan, seen._replace(change=1.5)), seen).number == 4
    assert (
        policy.decide(policy.decide(plan, seen._replace(change=0.1)), seen._replace(has_whole_tasks=True)).number == 1
    )
    assert policy.decide(plan, seen._replace(now=plan.rests_until)).number == 4


def test_utilization_adds_tasks_only_while_each_step_makes_the_gpu_busier():
    plan = policy.decide(Plan(), SEEN._replace(busy_percent=10))
    assert (plan.number, plan.best, plan.gain) == (2, 2, None)
    assert policy.decide(plan, SEEN._replace(busy_percent=10)) == plan
    assert policy.decide(Plan(), SEEN._replace(busy_percent=60)).limit is Limit.UTILIZATION


def test_steps_are_compared_within_each_task():
    before = [Sample("fast", 0, 1, 1000, 1), Sample("fast", 1, 1, 1000, 1)]
    after = [Sample(task, 2, 1, work, 2) for task, work in [("fast", 900), ("slow", 3)] * 2]
    assert throughput.compare(before, after, Scatter()).ratio == pytest.approx(1.8)


def peaks_of(tasks):
    peaks = Peaks()
    for parameters, megabytes in tasks:
        peaks.add(Peak({name: str(value) for name, value in parameters.items()}, megabytes))
    peaks.update([])
    return peaks


def test_a_task_is_expected_to_need_what_tasks_like_it_did():
    draw = random.Random(0).random
    grid = [(size, width) for size in (1, 10) for width in (1, 3)] * 3
    peaks = peaks_of(({"size": size, "width": width, "lr": draw()}, 1000 * size * width) for size, width in grid)
    assert peaks.expected({"size": "1", "width": "3", "lr": "new"}) == 3000
    assert peaks.expected({"size": "10", "width": "1", "lr": "new"}) == 10000
    assert peaks.expected({"size": "5", "width": "1", "lr": "new"}) == 30000


def test_a_drawn_width_is_expected_to_need_what_the_next_larger_one_did():
    draw = random.Random(0).random
    peaks = peaks_of(({"lr": draw(), "width": width}, 10 * width) for width in (900, 100, 500, 300, 700, 200, 1000))
    assert [peaks.expected({"lr": "0.5", "width": width}) for width in ("250", "50", "2000")] == [3000, 1000, 10000]


def test_a_number_at_which_tasks_timed_out_is_halved_and_long_avoided():
    plan = policy.after_crowding(Plan(8, 8), 8, Limit.TASK_TIME, lost_seconds=8, now=10)
    assert (plan.best, policy.look_again(plan, 100).too_many, policy.look_again(plan, 1000).too_many) == (4, 8, None)


def test_the_gain_after_crowding_rests_on_what_was_measured():
    _, plan = search(scales_to(5))
    assert policy.after_crowding(plan, 4, Limit.GPU_MEMORY, 1, 1).gain == pytest.approx(3)


def full_gpus(sizes, tasks):
    """A packer whose first GPU runs that many tasks, as it has learned to."""
    packer = Packer({"0": Packing("0", tasks, tasks, None, None)})
    gpus = {number: packer.add_gpu(0, str(number), None, 0) for number in range(len(sizes))}
    for number, gpu in gpus.items():
        gpu.slots += range(48 * number, 48 * number + 48)
    devices = [DeviceReading(number, MemoryReading(size, 0, None), 0) for number, size in enumerate(sizes)]
    packer.read(0, gpus, NodeReading(devices, None, 64, None), 0)
    for task in range(tasks):
        packer.started(gpus[0], task, task, {}, False, 0)
    return packer, gpus


def test_a_task_does_not_run_again_on_a_smaller_gpu():
    packer, gpus = full_gpus([80000, 16000], 2)
    assert packer.plan_rerun(gpus[0], 1, Limit.GPU_MEMORY, False, 1) == 1
    assert packer.obstacle(gpus[1], 48, 1, {}) is Limit.GPU_MEMORY
    packer.remove_gpu(gpus[0])
    assert packer.obstacle(gpus[1], 48, 1, {}) is None


def test_the_last_task_of_a_draining_gpu_does_not_lower_the_number_to_one():
    packer, gpus = full_gpus([80000], 8)
    for slot in range(1, 8):
        packer.ended(gpus[0], slot, "succeeded", False, 1)
    packer.update(0, {}, 1)
    packer.plan_rerun(gpus[0], 0, Limit.GPU_MEMORY, False, 2)
    assert packer.update(0, {}, 2)[0].best == 7


def test_a_program_that_runs_out_and_goes_on_by_design_is_left_be():
    packer, gpus = full_gpus([80000, 80000], 2)
    for task in (10, 11):
        packer.started(gpus[1], 48, task, {}, False, 0)
        assert not packer.plan_rerun(gpus[1], 48, Limit.GPU_MEMORY, True, 1)
        packer.ended(gpus[1], 48, "succeeded", False, 1)
    assert not packer.plan_rerun(gpus[0], 0, Limit.GPU_MEMORY, True, 1)
    packer.plan_rerun(gpus[0], 1, None, True, 1)
    assert packer.plan_rerun(gpus[0], 0, Limit.GPU_MEMORY, True, 1)


def test_memory_that_cannot_be_told_apart_is_shared_with_idle_workers():
    memory = Memory(Peaks())
    memory.read(MemoryReading(80000, 0, None))
    memory.start(0, 0, {})
    memory.read(MemoryReading(80000, 36000, None), idle_workers=[1, 2, 3])
    assert memory.running == [Peak({}, 9000)]


def test_a_bar_counts_only_once_its_task_uses_the_gpu():
    packer, gpus = full_gpus([80000], 1)

    def samples():
        return [gpus[0].sample_steps(0, Steps("bar", now, has_results=False), now) for now in (1, 2)]

    assert samples() == [None, None]
    packer.read(0, gpus, NodeReading([DeviceReading(0, MemoryReading(80000, 900, None), 0)], None, 64, None), 0)
    assert samples()[1].work == 1


def test_threads_are_for_eight_tasks_until_a_number_is_chosen():
    packer, gpus = full_gpus([80000], 2)
    assert packer.likely_number(gpus[0], 0) == 8
    packer.plan_rerun(gpus[0], 1, Limit.GPU_MEMORY, False, 1)
    assert packer.likely_number(gpus[0], 0) == 1


def test_one_hungry_task_sets_no_rule_but_two_do():
    tasks = [({"seed": seed}, 1000) for seed in range(8)] + [({"seed": 8}, 70000)]
    assert peaks_of(tasks).expected({"seed": "10"}) == 1000
    assert peaks_of([*tasks, ({"seed": 9}, 60000)]).expected({"seed": "10"}) == 70000


def test_a_damaged_event_is_skipped():
    ledger, packing = Ledger(1), Packing("A100", 8, 4, 3.5, Limit.CPUS, None, 900, 2000)
    event = {"event": "packing", "shard": 0, **packing.to_json()}
    assert [ledger.apply(each) for each in (event, dict(event, best="many"), dict(event, limit="?"))] == [
        True,
        False,
        False,
    ]
    assert ledger.packings == {(0, "A100"): packing}


def test_what_is_said():
    found = [Packing("A100", 8, 4, 3.54, None), Packing("T4", 6, 6, 5.0, Limit.GPU_MEMORY, fitting=2)]
    found.append(Packing("H100", 8, 8, 4.0, Limit.PROGRESS, gain_error=0.5))
    assert describe(found, is_running=True) == [
        "4 tasks on each A100, 3.5x as fast as one at a time, now trying 8",
        "2 tasks on each T4 (limited by GPU memory), 2.0x as fast as one at a time",
        "8 tasks on each H100 (more were no faster), 1.5x to 8.0x as fast as one at a time",
    ]


EIGHT = Workload(every_task(scales_to(8)))
SIZES = [3000, 6000, 15000, 30000]
GRID = replace(EIGHT, megabytes=lambda task: SIZES[task // 50], parameters=lambda task: {"size": str(task // 50), "seed": str(task % 50)})  # fmt: skip
LATE = replace(EIGHT, megabytes=every_task(18000), peak_at=0.5)


@pytest.mark.parametrize(
    ("workload", "fixed", "most"),
    [
        (EIGHT, 8, 1.1),
        (replace(EIGHT, steps=10, gpus=2, tasks=400), 8, 1.1),
        (replace(EIGHT, steps=20, seconds=1.5), 8, 1.1),
        (Workload(every_task(slower_past(3))), 3, 1.1),
        (Workload(every_task(loses)), 1, 1.1),
        (Workload(every_task(scales_to(32)), cores=4, cores_per_task=1), 4, 1.1),
        (LATE, 4, 1.2),
        (replace(LATE, readings="device"), 4, 1.2),
        (replace(LATE, readings="none"), 4, 1.2),
        (GRID, 2, 0.7),
        (replace(GRID, readings="none"), 2, 0.7),
    ],
)
def test_a_simulated_sweep_keeps_up_with_the_right_fixed_number(workload, fixed, most):
    result = Simulation(workload, seed=1).run()
    assert result.failed == 0
    assert result.seconds <= most * Simulation(workload, seed=1, fixed=fixed).run().seconds


@pytest.mark.parametrize("readings", ["processes", "device", "none"])
def test_a_hungry_task_does_not_slow_the_rest_for_good(readings):
    workload = replace(EIGHT, tasks=300, megabytes=lambda task: 79000 if task == 40 else 3000, readings=readings)
    result = Simulation(workload, seed=1).run()
    assert (result.failed, result.reruns > 0, result.decisions[-1][1].best >= 8) == (0, True, True)


def test_a_batch_size_that_never_fits_does_not_slow_the_others():
    sizes = [3000, 3000, 6000, 90000]
    workload = replace(EIGHT, megabytes=lambda task: sizes[task % 4], parameters=lambda task: {"size": str(task % 4)})
    result = Simulation(replace(workload, readings="none"), seed=1).run()
    assert (result.failed, result.decisions[-1][1].best >= 8) == (50, True)


def test_the_number_follows_the_mix_of_tasks():
    workload = Workload(lambda task: scales_to(8) if 60 <= task < 400 else loses, tasks=520)
    bests = [decision.best for _, decision in Simulation(workload, seed=1).run().decisions]
    assert (bests[2], max(bests) >= 8, bests[-1] <= 2) == (1, True, True)


def test_long_tasks_gain_within_a_tenth_of_their_time():
    result = Simulation(replace(EIGHT, tasks=16, seconds=60, steps=600, start_up=0.01), seed=1).run()
    assert next((time for time, rate in result.rates if rate > 6), math.inf) < 6


@pytest.mark.parametrize("signs", [{"steps": 300}, {"busy_percent": 10}])
def test_a_first_task_that_ends_at_once_does_not_hold_long_ones_back(signs):
    workload = replace(EIGHT, tasks=17, seconds=60, start_up=0.001, length=lambda task: 1 if task else 0.001, **signs)
    assert next((time for time, rate in Simulation(workload, seed=1).run().rates if rate > 6), math.inf) < 45


def test_what_was_learned_spares_the_search():
    learned = {"card": Packing("card", 8, 8, 7.9, Limit.PROGRESS, gpu_megabytes=18000)}
    result = Simulation(LATE, seed=1, learned=learned).run()
    assert (result.reruns, result.rates[10][1] > 3) == (0, True)
    assert describe([result.decisions[-1][1]], is_running=False)[0].startswith("4 tasks on each GPU (limited by GPU")
