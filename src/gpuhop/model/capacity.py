"""What a target has, and who holds it. None is unknown."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..remote.system.files import Json


class Gpus(NamedTuple):
    type: str | None
    free: int | None = None
    total: int | None = None
    least_free: int = 0  # Of a sum in which some nodes are unknown.
    price: float | None = None  # Dollars an hour, for one.
    stock: str | None = None


class Holder(NamedTuple):
    who: str | None  # A user, a namespace or a project.
    what: str
    gpus: float | None


class Node(NamedTuple):
    name: str
    state: str
    gpus: Sequence[Gpus]
    groups: Sequence[str] = ()  # Partitions, or a node pool.
    holders: Sequence[Holder] = ()


class Capacity(NamedTuple):
    gpus: Sequence[Gpus] = ()
    nodes: Sequence[Node] = ()
    waiting: int | None = None
    holders: Sequence[Holder] = ()  # Those whose node is not told.
    is_rented: bool = False
    quota: str | None = None
    notes: Sequence[str] = ()
    error: str | None = None


UNKNOWN = (Gpus(None),)


def of_nodes(nodes: Sequence[Node], waiting: int | None, notes: Sequence[str] = ()) -> Capacity:
    return Capacity(by_type([each for node in nodes for each in node.gpus]), nodes, waiting, notes=notes)


def by_type(parts: Sequence[Gpus]) -> list[Gpus]:
    kinds: dict[str | None, list[Gpus]] = {}
    for part in parts:
        kinds.setdefault(part.type, []).append(part)
    return [
        Gpus(name, _sum([p.free for p in same]), _sum([p.total for p in same]), sum(p.free or 0 for p in same))
        for name, same in kinds.items()
    ]


def _sum(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def to_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        found = {key: to_json(each) for key, each in value._asdict().items()}
        return {**found, "least_free": value.free or value.least_free} if isinstance(value, Gpus) else found
    return [to_json(each) for each in value] if isinstance(value, list | tuple) else value


def from_json(value: Json) -> Capacity:
    return Capacity(**{**value, **_parts(value), "nodes": [node_from_json(each) for each in value["nodes"]]})


def node_from_json(value: Json) -> Node:
    return Node(**{**value, **_parts(value)})


def _parts(value: Json) -> Json:
    return {"gpus": [Gpus(**each) for each in value["gpus"]], "holders": [Holder(**each) for each in value["holders"]]}
