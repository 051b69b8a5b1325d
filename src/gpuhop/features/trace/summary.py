"""These functions present a profile as JSON, as a few sentences, and as tables."""

import statistics

from ...remote.system.files import Json
from ...remote.system.formatting import count
from .bottleneck import find_bottleneck
from .measures import LONGEST_GAPS, Device, Gap, Measures, Tally
from .profile import Profile
from .tables import Cell, Table, microseconds, name, number, share, time

_MAX_STEPS_LISTED = 20


def as_json(profile: Profile, top: int) -> Json:
    cause, sentences = find_bottleneck(profile)
    value = {"verdict": " ".join(sentences), "cause": cause, **_figures(profile, top), "warnings": profile.warnings}
    if len(profile.ranks) > 1:
        value["slowest_rank"], value["slowest_file"] = profile.slowest.rank, profile.slowest.file
        value["ranks"] = [
            {"rank": rank.rank, "file": rank.file, **_figures(Profile([rank], [], []), top)} for rank in profile.ranks
        ]
    return value


def _figures(profile: Profile, top: int) -> Json:
    kernels, spans = profile.tally(lambda rank: rank.kernels), profile.tally(lambda rank: rank.spans)
    times = _times(profile.gpu)
    if not profile.devices:
        times["span_us"] = microseconds(sum(rank.cpu_span for rank in profile.ranks))
        times["busy_us"] = microseconds(sum(rank.cpu_busy for rank in profile.ranks))
        times["idle_us"] = microseconds(sum(rank.cpu_span - rank.cpu_busy for rank in profile.ranks))
        times["total_us"] = microseconds(spans.total.total())
    return {
        "events": sum(rank.events for rank in profile.ranks),
        "lanes": sum(rank.lanes for rank in profile.ranks),
        "devices": len(profile.devices),
        "kernels": kernels.count.total(),
        "distinct_kernels": len(kernels.count),
        "kernel_total_us": microseconds(kernels.total.total()),
        **times,
        "steps_us": {step: microseconds(duration) for step, duration in profile.steps.items()},
        "top": _entries(kernels if profile.devices else spans, top, "total_us"),
        "operators": _entries(profile.tally(lambda rank: rank.operators), top, "self_us"),
        "gaps": [
            {
                "rank": rank.rank,
                "device": gap.device,
                "at_us": microseconds(gap.at),
                "duration_us": microseconds(gap.duration),
                "cpu": gap.cpu,
                "cpu_us": microseconds(gap.cpu_time),
            }
            for gap, rank in _gaps(profile)
        ],
        "per_device": [
            {"rank": rank.rank, "device": device.name, **_times(device)}
            for rank in profile.ranks
            for device in rank.devices
        ],
    }


def _times(device: Device) -> Json:
    return {f"{key}_us": microseconds(getattr(device, key)) for key in Device._fields[1:]}


def _entries(tally: Tally, top: int, key: str) -> list[Json]:
    """Return the largest entries of a tally as JSON, with their times under `key`."""
    return [{"name": each, key: microseconds(total), "count": tally.count[each]} for each, total in tally.top(top)]


def _gaps(profile: Profile) -> list[tuple[Gap, Measures]]:
    """Return the longest gaps of all ranks, each with its rank."""
    gaps = [(gap, rank) for rank in profile.ranks for gap in rank.gaps]
    return sorted(gaps, key=lambda pair: -pair[0].duration)[:LONGEST_GAPS]


def headline(profile: Profile) -> list[str]:
    """Return the few sentences that summarise a profile: its bottleneck and its step times."""
    lines = find_bottleneck(profile)[1]
    if steps := list(profile.steps.values()):
        median, low, high = (time(pick(steps)).text for pick in (statistics.median, min, max))
        lines.append(f"{count(len(steps), 'step')}: median {median}, from {low} to {high}.")
    return lines


def tables(profile: Profile, top: int, max_steps: int = _MAX_STEPS_LISTED) -> list[Table]:
    """Return the tables that have rows. The table of steps is left out if there are more than `max_steps`."""
    steps = [[name(step), time(duration)] for step, duration in profile.steps.items()]
    found = [
        Table("Steps", ["STEP", "TIME"], steps if len(steps) <= max_steps else []),
        _ranks(profile),
        _devices(profile),
        _largest("Kernels", "TIME", "KERNEL", profile.tally(lambda rank: rank.kernels), top),
        _largest("Copies", "TIME", "COPY", profile.tally(lambda rank: rank.copies), top),
        _largest("Operators", "SELF TIME", "OPERATOR", profile.tally(lambda rank: rank.operators), top),
        _longest_gaps(profile),
    ]
    return [table for table in found if table.rows]


def _gpu_name(profile: Profile, rank: Measures, device: str) -> Cell:
    return name(f"{device} of {profile.label(rank)}" if len(profile.ranks) > 1 else device)


def _ranks(profile: Profile) -> Table:
    rows = [
        [name(profile.label(rank)), number(len(rank.steps)), *map(time, (rank.whole, rank.waiting))]
        for rank in profile.ranks
    ]
    return Table("Ranks", ["RANK", "STEPS", "TIME", "COMMUNICATING"], rows if len(rows) > 1 else [])


def _devices(profile: Profile) -> Table:
    def part(value: int, span: int) -> Cell:
        return Cell(f"{time(value).text} ({share(value, span).text})", value)

    rows = [
        [_gpu_name(profile, rank, gpu.name), time(gpu.span)]
        + [part(value, gpu.span) for value in (gpu.busy, gpu.idle, gpu.compute, gpu.memory, gpu.exposed_comm)]
        for rank in profile.ranks
        for gpu in rank.devices
    ]
    return Table("GPUs", ["GPU", "SPAN", "BUSY", "IDLE", "COMPUTE", "COPIES", "EXPOSED COMM"], rows)


def _largest(title: str, measure: str, noun: str, tally: Tally, top: int) -> Table:
    whole = tally.total.total()
    rows = [[time(total), share(total, whole), number(tally.count[each]), name(each)] for each, total in tally.top(top)]
    return Table(title, [measure, "SHARE", "CALLS", noun], rows)


def _longest_gaps(profile: Profile) -> Table:
    def cpu_activity(gap: Gap) -> Cell:
        if gap.cpu is None:
            return name("no long operator: Python, short operators, or code that is not traced")
        part = f" ({share(gap.cpu_time, gap.duration).text} of it)"
        return Cell(name(gap.cpu).text + part, gap.cpu + part)

    rows = [
        [time(gap.duration), time(gap.at), _gpu_name(profile, rank, gap.device), cpu_activity(gap)]
        for gap, rank in _gaps(profile)
    ]
    return Table("Longest gaps", ["GAP", "AT", "GPU", "THE CPU WAS IN"], rows)
