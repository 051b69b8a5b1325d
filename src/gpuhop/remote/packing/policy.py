"""These pure functions choose the number of tasks on a GPU, from what has been observed.

The search keeps the best number so far, and tries one other at a time. It takes large steps until one does not pay,
and then bisects. Once it has settled it rests, forgets its bounds, and looks again.
"""

import math
from typing import Mapping, NamedTuple, Optional

from ..jobdir.packing import Limit
from .throughput import Comparison

# Progress counts as rising if it grows as the number of tasks to this power: by 6% for twice as many.
_LEAST_ELASTICITY = 0.08
_STILL_RISING = 0.2
_NEARLY_LINEAR = 0.8
_STANDARD_ERRORS = 2.0
_MOST_SAMPLES = 32
_SMALL_STEP, _MEDIUM_STEP, _LARGE_STEP, _FIRST_STEP = 1.25, 1.5, 2.0, 4.0
_WAITING_FOR_FIRST_STEP = 32  # In a shorter sweep, four tasks that slow each other would cost too much.
_SHARE_OF_WAITING = 1 / 3  # The most that one step starts, since a step that does not pay cannot be taken back.
_RESOLUTION = 1.3  # Numbers that are closer than this factor are not told apart.
_LOSS_FROM_LOOKING = 0.025  # Of the sweep's time.
_LOSS_IF_UNKNOWN = 0.25  # Of a trial that is given up before its tasks have ended.
_SURE_ERROR = 0.2
_FAR_SLOWER = 1 / 3
_MOST_BUSY_PERCENT = 90
_BUSIER = 1.15


class Plan(NamedTuple):
    """A plan is the state of the search. Times are seconds since the first task began."""

    number: int = 1  # The most tasks that may run on a GPU now. While it is not `best`, it is on trial.
    best: int = 1
    gain: Optional[float] = 1.0  # Of `best` over one task at a time, if that has been measured.
    gain_error: float = 0.0  # The standard error of its logarithm: that of the least certain step.
    gains: Mapping[int, float] = {}  # Of each number that has been the best.
    too_few: Optional[int] = None
    too_many: Optional[int] = None
    step: Optional[float] = None  # The factor of the next step that no bound limits.
    limit: Optional[Limit] = None  # What keeps `best` from being higher.
    fitting: Optional[int] = None  # How many run, if memory has since kept that below `best`.
    looked_at: float = 0.0  # When this search began.
    lost_seconds: float = 0.0  # What its trials have cost.
    rests_until: Optional[float] = None  # Set once it has settled.
    keeps_bound_until: float = 0.0  # Until when `too_many` is not forgotten, since tasks have timed out there.
    busy_percent: float = 0.0  # Before the last step that went by the GPU's readings.


class Observation(NamedTuple):
    """An observation is what is known of the GPUs of one model, at one moment."""

    now: float
    seconds: float  # Since `number` last changed.
    waiting: int  # Tasks, for each GPU.
    most: int  # How many tasks memory, CPUs and slots have room for on a GPU.
    most_because: Limit
    running: int = 0  # On the fullest GPU, now.
    tasks: Optional[float] = None  # The mean number on a GPU under this plan, once their progress has been measured.
    has_whole_tasks: bool = False  # Whether some have run from start to end at the best number.
    comparison: Optional[Comparison] = None  # Of the number on trial with the best.
    is_trial_long: bool = False  # Whether several rounds of tasks have ended in it.
    change: Optional[float] = None  # The factor by which progress at the best number has changed, if it has.
    busy_percent: Optional[float] = None  # The GPUs' utilisation, given only where tasks show no progress.


def decide(plan: Plan, seen: Observation) -> Plan:
    """Return the plan that follows from an observation."""
    if plan.number != plan.best:
        if seen.comparison:
            return _judge_trial(plan, seen, seen.comparison)
        # If the best number has no samples of the same kind, it must run again to get some.
        return plan._replace(number=plan.best) if seen.is_trial_long else plan
    if seen.change:
        return _after_change(plan, seen, seen.change)
    if seen.tasks is None:
        return plan if seen.busy_percent is None else _go_by_utilization(plan, seen, seen.busy_percent)
    # While tasks outlast the rests, trials of higher numbers must not keep a lower one from ever being tried.
    awaits_whole_tasks = plan.best > 1 and not plan.too_few and not seen.has_whole_tasks
    if plan.rests_until is not None and seen.now >= plan.rests_until and not awaits_whole_tasks:
        # If tasks run nearly as fast as alone, and their pace has not changed, then fewer cannot do better.
        is_linear = (plan.gain or 0) > _NEARLY_LINEAR * plan.best and plan.gain_error < _SURE_ERROR
        plan = look_again(plan, seen.now)._replace(too_few=plan.best - 1 if is_linear else None)
    running = min(round(seen.tasks), plan.best)
    number = _next_trial(plan, seen, running)
    if number is not None:
        return plan._replace(number=number)
    return _settle(plan, seen, running) if plan.rests_until is None else plan


def look_again(plan: Plan, now: float) -> Plan:
    """Return a plan that searches around the best number, with small steps."""
    too_many = plan.too_many if now < plan.keeps_bound_until else None
    plan = plan._replace(too_few=None, too_many=too_many, looked_at=now, lost_seconds=0.0, rests_until=None)
    return plan._replace(number=plan.best, step=_SMALL_STEP)


def after_crowding(plan: Plan, tasks: int, limit: Limit, lost_seconds: float, now: float) -> Plan:
    """Return the plan after a task has failed because that many ran on its GPU."""
    too_many = max(min(tasks, plan.too_many or tasks), 2)
    best = min(plan.best, too_many - 1)
    if limit is Limit.TASK_TIME:  # A whole round of tasks is lost to each such mistake.
        best = min(best, max(tasks // 2, 1))
        plan = plan._replace(keeps_bound_until=max(plan.keeps_bound_until, now) + lost_seconds / _LOSS_FROM_LOOKING)
    return plan._replace(
        number=best,
        best=best,
        gain=plan.gain if best == plan.best else _least_gain(plan, best),
        too_few=plan.too_few and min(plan.too_few, best - 1),
        too_many=too_many,
        limit=limit,
        fitting=None,
        lost_seconds=plan.lost_seconds + lost_seconds,
        rests_until=None,
    )


def _least_gain(plan: Plan, best: int) -> Optional[float]:
    """Return what a number must gain at least, by those that were measured. Neighbours make no task faster."""
    floors = (gain * min(best / number, 1) for number, gain in plan.gains.items())
    return 1.0 if best == 1 else max(floors, default=None)


def _after_change(plan: Plan, seen: Observation, factor: float) -> Plan:
    """Return the plan for a new mix of tasks. If they are far slower, that may well be from sharing."""
    if factor < _FAR_SLOWER and plan.best == 1 < seen.running:
        # A trial was lost to tasks of another kind, such as one that found its output and left. Its own still run.
        return Plan(seen.running, seen.running, gain=None, step=_LARGE_STEP, looked_at=seen.now)
    if factor < _FAR_SLOWER and plan.best > 1:
        return look_again(plan, seen.now)._replace(too_few=0, gain=None, gains={})
    return plan if plan.rests_until is None else look_again(plan, seen.now)


def _settle(plan: Plan, seen: Observation, running: int) -> Plan:
    """Return the plan at rest, with what limits it."""
    # It rests no longer than it has run, so that an early mistake is soon undone.
    rest = min(max(plan.lost_seconds / _LOSS_FROM_LOOKING, seen.now - plan.looked_at, seen.now / 10), seen.now)
    plan = plan._replace(rests_until=seen.now + rest, fitting=None)
    if seen.waiting and running < plan.best and seen.most_because in (Limit.GPU_MEMORY, Limit.HOST_MEMORY):
        return plan._replace(limit=seen.most_because, fitting=running)
    if plan.too_many or (plan.limit and not seen.waiting):
        return plan
    return plan._replace(limit=_obstacle(plan, seen))


def _judge_trial(plan: Plan, seen: Observation, found: Comparison) -> Plan:
    """Keep the number on trial, or go back. While the evidence allows either, return the plan as it is."""
    distance = math.log(plan.number / plan.best)
    advantage = math.log(found.ratio) - _LEAST_ELASTICITY * distance
    is_clear = abs(advantage) > _STANDARD_ERRORS * found.error
    if found.is_upper_bound:
        is_decided = is_clear and advantage < 0
    else:
        is_as_good_as_it_gets = found.samples >= min(max(4 * found.samples_before, plan.number), _MOST_SAMPLES)
        is_decided = is_clear or is_as_good_as_it_gets or found.error < abs(distance) / 6
    if not is_decided:
        return plan
    # Where the first task is all there is to go by, a wrong "no" costs far more than a wrong "yes".
    is_doubtful = not is_clear and found.samples_before == 1 and distance > 0
    if advantage + (found.error if is_doubtful else 0) > 0:
        return _keep(plan, found.ratio, found.error)
    loss = max(1 - found.ratio, _LOSS_IF_UNKNOWN if found.is_upper_bound else 0)
    plan = plan._replace(lost_seconds=plan.lost_seconds + loss * seen.seconds, rests_until=None)
    if plan.number < plan.best:
        return plan._replace(number=plan.best, too_few=plan.number)
    return plan._replace(number=plan.best, too_many=plan.number, limit=Limit.PROGRESS)


def _keep(plan: Plan, ratio: float, error: float) -> Plan:
    """Return the plan in which the number on trial is the best, and makes `ratio` times the progress."""
    number, former = plan.number, plan.best
    gain = 1.0 if number == 1 else plan.gain and min(plan.gain * ratio, number)
    gain_error = 0.0 if number == 1 else max(plan.gain_error, error)
    gains = {**plan.gains, number: gain} if gain else {}
    plan = plan._replace(best=number, gain=gain, gain_error=gain_error, gains=gains, fitting=None, rests_until=None)
    elasticity = math.log(ratio) / math.log(number / former)
    if number < former:
        step = _LARGE_STEP if elasticity < -_LEAST_ELASTICITY else _SMALL_STEP
        return plan._replace(too_many=former, step=step, limit=Limit.PROGRESS)
    limit = plan.limit if plan.too_many else None
    if elasticity + error / math.log(number / former) > _NEARLY_LINEAR:  # Noise gets the benefit of the doubt.
        return plan._replace(too_few=number - 1, step=_LARGE_STEP, limit=limit)
    if plan.step == _MEDIUM_STEP and elasticity > _STILL_RISING:  # The curve bends, but has shown no peak.
        return plan._replace(too_few=number - 1, limit=limit)
    # No task runs faster for having neighbours, so it takes at least `former * ratio` tasks to match this progress.
    return plan._replace(too_few=max(former, math.ceil(former * ratio) - 1), step=_MEDIUM_STEP, limit=limit)


def _next_trial(plan: Plan, seen: Observation, running: int) -> Optional[int]:
    """Return the next number to try, or None if none is left. Memory may keep `running` below the best number."""
    if not seen.waiting:
        return None
    below, above = _step_down(plan, seen, running), _step_up(plan, seen)
    return (above or below) if plan.too_few is None else (below or above)


def _step_down(plan: Plan, seen: Observation, running: int) -> Optional[int]:
    # The number falls only as tasks end, so it takes whole tasks to judge the step, and a sweep that outlasts them.
    if running == 1 or not seen.has_whole_tasks or seen.waiting < 2 * running:
        return None
    if plan.too_few is None:
        return min(round(running / (plan.step or _SMALL_STEP)), running - 1)
    return _between(plan.too_few, running) if plan.too_few else running // 2


def _step_up(plan: Plan, seen: Observation) -> Optional[int]:
    if _obstacle(plan, seen):
        return None
    if plan.too_many:
        number = _between(plan.best, plan.too_many)
    else:
        is_long = plan.best == 1 and seen.waiting >= _WAITING_FOR_FIRST_STEP
        number = max(round(plan.best * (plan.step or (_FIRST_STEP if is_long else _LARGE_STEP))), plan.best + 1)
    return number and min(number, _highest(plan, seen))


def _between(low: int, high: int) -> Optional[int]:
    """Return the number halfway between two, by ratio, or None if they are too close for one."""
    if high - low < 2 or high < low * _RESOLUTION:
        return None
    return min(max(round(math.sqrt(low * high)), low + 1), high - 1)


def _highest(plan: Plan, seen: Observation) -> int:
    return min(seen.most, plan.best + max(int(seen.waiting * _SHARE_OF_WAITING), 1))


def _obstacle(plan: Plan, seen: Observation) -> Optional[Limit]:
    """Return what keeps the number from rising now, if anything does."""
    if not seen.waiting:
        return Limit.TASKS
    return seen.most_because if seen.most <= plan.best else None


def _go_by_utilization(plan: Plan, seen: Observation, percent: float) -> Plan:
    """Add tasks while the GPU would still be idle at times, and only once the last ones have made it busier."""
    if percent <= plan.busy_percent * _BUSIER:
        return plan
    fitting = int(plan.best * _MOST_BUSY_PERCENT / percent)
    if _obstacle(plan, seen):
        return plan._replace(limit=_obstacle(plan, seen))
    if fitting <= plan.best:
        return plan._replace(limit=plan.limit or Limit.UTILIZATION)
    number = min(fitting, 2 * plan.best, _highest(plan, seen))
    return Plan(number, number, gain=None, step=_MEDIUM_STEP, busy_percent=percent)
