"""These records say which GPUs a target has, and who holds them. None stands for unknown."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence


class Gpus(NamedTuple):
    """These are the GPUs of one type, on a node or on a whole target."""

    type: Optional[str]
    free: Optional[int] = None
    total: Optional[int] = None
    least_free: int = 0  # Of a sum in which some nodes are unknown.
    price: Optional[float] = None  # Dollars an hour, for one.
    stock: Optional[str] = None


class Holder(NamedTuple):
    """A holder is a job or a process that has GPUs."""

    who: Optional[str]  # A user, a namespace or a project.
    what: str
    gpus: Optional[float]


class Node(NamedTuple):
    """This is one machine of a target, with its GPUs and their holders."""

    name: str
    state: str
    gpus: Sequence[Gpus]
    groups: Sequence[str] = ()  # Partitions, or a node pool.
    holders: Sequence[Holder] = ()


class Capacity(NamedTuple):
    """This is all that `gpuhop gpus` shows of one target."""

    gpus: Sequence[Gpus] = ()
    nodes: Sequence[Node] = ()
    waiting: Optional[int] = None
    holders: Sequence[Holder] = ()  # Those whose node is unknown.
    is_rented: bool = False
    quota: Optional[str] = None
    notes: Sequence[str] = ()
    error: Optional[str] = None


UNKNOWN = (Gpus(None),)


def of_nodes(nodes: Sequence[Node], waiting: Optional[int], notes: Sequence[str] = ()) -> Capacity:
    """Return the capacity of a target that consists of these nodes."""
    return Capacity(by_type([each for node in nodes for each in node.gpus]), nodes, waiting, notes=notes)


def by_type(parts: Sequence[Gpus]) -> List[Gpus]:
    """Add up the GPUs of each type. A sum is None if any of its parts is."""
    kinds: Dict[Optional[str], List[Gpus]] = {}
    for part in parts:
        kinds.setdefault(part.type, []).append(part)
    return [
        Gpus(name, _sum([p.free for p in same]), _sum([p.total for p in same]), sum(p.free or 0 for p in same))
        for name, same in kinds.items()
    ]


def _sum(counts: List[Optional[int]]) -> Optional[int]:
    return None if None in counts else sum(filter(None, counts))


def to_json(value: Any) -> Any:
    """Convert these records to dicts and lists."""
    if hasattr(value, "_asdict"):
        found = {key: to_json(each) for key, each in value._asdict().items()}
        return {**found, "least_free": value.free or value.least_free} if isinstance(value, Gpus) else found
    return [to_json(each) for each in value] if isinstance(value, (list, tuple)) else value
