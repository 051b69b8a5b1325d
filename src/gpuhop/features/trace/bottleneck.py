"""These functions find a profile's bottleneck, and describe it."""

from ...remote.system.formatting import count
from .measures import BETWEEN_OPERATORS
from .profile import Profile
from .tables import name, share, time

_SIGNIFICANT_SHARE = 0.15
_UNEVEN = 1.1
_LOAD_FASTER = "Give the DataLoader more workers (num_workers), or prepare the data beforehand."


def find_bottleneck(profile: Profile) -> tuple[str, list[str]]:
    """Return an id of the profile's bottleneck, for scripts, and the sentences that describe it."""
    cause, sentences = _of_gpu(profile) if profile.devices else _of_cpu(profile)
    return cause, sentences + _of_ranks(profile)


def _of_gpu(profile: Profile) -> tuple[str, list[str]]:
    """Return the bottleneck of a profile that has GPU work."""
    gpu = profile.gpu
    subject = "the GPU is" if len(profile.devices) == 1 else f"the {len(profile.devices)} GPUs are"
    idle = f"{subject} idle {share(gpu.idle, gpu.span).text} of the time"
    lost = max(gpu.idle, gpu.exposed_comm, gpu.exposed_memory)
    if lost <= _SIGNIFICANT_SHARE * gpu.span:
        kernels = profile.tally(lambda rank: rank.kernels)
        return "compute", [
            f"Bound by compute: {subject} busy {share(gpu.busy, gpu.span).text} of the time.",
            *(
                f"The largest kernel is {name(kernel).text}, at {share(total, kernels.total.total()).text}."
                for kernel, total in kernels.top(1)
            ),
        ]
    comm = f"{share(gpu.exposed_comm, gpu.span).text} of the time goes to communication that no compute hides"
    if lost == gpu.exposed_comm:
        return "communication", [
            f"Waiting for communication: {comm}.",
            "Look for a slow rank, or exchange less often with larger batches or gradient accumulation.",
        ]
    if lost == gpu.exposed_memory:
        return "copies", [
            f"Waiting for copies: {share(lost, gpu.span).text} of the time goes to copies that no kernel hides.",
            "Keep tensors on the GPU, or copy with pin_memory=True and non_blocking=True.",
        ]
    also = [f"Another {comm}."] if gpu.exposed_comm > _SIGNIFICANT_SHARE * gpu.span else []
    if gpu.idle_for_data * 3 >= gpu.idle:
        loading = f"for {share(gpu.idle_for_data, gpu.idle).text} of that the CPU is loading data"
        return "data", [f"Waiting for data: {idle}, and {loading}.", *also, _LOAD_FASTER]
    if gpu.idle_in_short_gaps * 2 >= gpu.idle:
        return "launches", [
            f"Waiting for kernel launches: {idle}, mostly in gaps under 100 us.",
            *also,
            "Try larger batches, torch.compile or CUDA graphs.",
        ]
    if gpu.idle_while_awaited * 2 >= gpu.idle:
        awaited = f"for {share(gpu.idle_while_awaited, gpu.idle).text} of that the CPU is waiting for a GPU"
        return "unseen_work", [
            f"Waiting for work that is not shown: {idle}, yet {awaited}.",
            *also,
            "Another process or GPU may hold it up, or the profiler may have missed kernels.",
        ]
    gap = max((gap for rank in profile.ranks for gap in rank.gaps), key=lambda gap: gap.duration)
    doing = f"in {name(gap.cpu).text}" if gap.cpu and gap.cpu_time * 2 >= gap.duration else "mostly in no one operator"
    return "cpu", [f"Waiting for the CPU: {idle}.", f"The longest gap, {time(gap.duration).text}, is {doing}.", *also]


def _of_cpu(profile: Profile) -> tuple[str, list[str]]:
    """Return the bottleneck of a profile that has no GPU work."""
    rank = profile.slowest
    if rank.loading > 2 * _SIGNIFICANT_SHARE * rank.whole:
        loading = share(min(rank.loading, rank.whole), rank.whole).text
        return "data", [f"Waiting for data: {loading} of the time goes to loading it. No GPU work.", _LOAD_FASTER]
    sentences = [f"No GPU work: {time(rank.whole).text} on {count(rank.lanes, 'thread')}."]
    for operator, total in rank.operators.top(2):
        if operator != BETWEEN_OPERATORS:
            sentences.append(f"The largest part is {name(operator).text}, at {time(total).text}.")
            break
        sentences.append(f"For {time(total).text} the thread that runs the steps is in no operator.")
    return "no_gpu", sentences


def _of_ranks(profile: Profile) -> list[str]:
    """Return a sentence on the slowest rank, if there are several ranks."""
    if len(profile.ranks) < 2:
        return []
    own = sorted((rank.whole - rank.waiting) / (len(rank.steps) or 1) for rank in profile.ranks)
    slowest = f"The slowest is {profile.label(profile.slowest)}"
    if own[-1] <= own[0] * _UNEVEN:
        return [f"{slowest}, but the {len(own)} ranks are within 10% of each other."]
    per = " a step" if profile.steps else ""
    return [f"{slowest}: apart from communication it takes {time(own[-1]).text}{per}, the fastest {time(own[0]).text}."]
