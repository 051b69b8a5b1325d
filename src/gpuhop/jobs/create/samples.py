"""These functions turn `--samples` and the distributions among the parameters into rows of values."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence

from ...model import distributions, grid
from ...model.options import Options
from ...remote.jobdir.spec import Settings
from ...remote.jobdir.tasks import Cell
from ...remote.search.space import Distribution, Search
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json

Space = dict[str, Distribution]

_SEEDS = 1_000_000
_RANDOM_BEFORE_TPE = 10  # As in Optuna. These are drawn here, so that checks and --smoke have whole commands.


def split(axes: Sequence[grid.Axis], has_samples: bool, warn: Callable[[str], None]) -> tuple[list[grid.Axis], Space]:
    """Return the parameters with plain values, and the distributions of the others. There are none without samples."""
    plain, space = [], {}
    for axis in axes:
        try:
            distribution = distributions.parse(axis.typed) if has_samples else None
        except ValueError as error:
            raise GpuhopError(f"-p {axis.name}={axis.typed}: {error}") from None
        if distribution is None:
            plain.append(axis)
        elif axis.name in space:
            raise GpuhopError(f"the parameter '{axis.name}' is given twice")
        else:
            space[axis.name] = distribution
        if not has_samples and distributions.is_distribution(axis.typed):
            warn(
                f"without --samples, {axis.name}={axis.typed} is no distribution, but text that is split at its commas"
            )
    return plain, space


def new_search(space: Space, options: Options) -> Search | None:
    """Return the search that the options ask for, if any."""
    if "samples" not in options:
        if needless := [name for name in ("sampler", "sample-seed") if name in options]:
            raise GpuhopError(f"--{needless[0]} needs --samples")
        return None
    if not space:
        raise GpuhopError("--samples needs a distribution to draw from, as in -p 'lr=loguniform(1e-5,1e-1)'")
    seed = options.get("sample-seed", random.SystemRandom().randrange(_SEEDS))
    return Search(space, options.get("sampler", "random"), seed, options["samples"])


def uses_tpe(tasks: Json) -> bool:
    """Tell whether TPE proposes the samples of the tasks with this description."""
    return bool(tasks.get("search") and tasks["search"]["sampler"] == "tpe")


def check(tasks: Json, settings: Settings, shards: int, warn: Callable[[str], None]) -> None:
    """Refuse a search that cannot be carried out, and warn of one that is weaker than it looks."""
    if uses_tpe(tasks) and not settings.objective:
        raise GpuhopError("--sampler tpe needs a metric to judge by. Add --minimize NAME or --maximize NAME")
    if uses_tpe(tasks) and shards > 1:
        raise GpuhopError(
            "--sampler tpe cannot go with --jobs, since the jobs do not see each other's results. "
            "Use --nodes, or --sampler random"
        )
    if settings.prune and shards > 1:
        warn(
            f"each of the {shards} jobs ranks only its own tasks, so --prune stops fewer of them, and later. "
            "With --nodes in place of --jobs, all are ranked together"
        )


def draw(search: Search, space: Mapping[str, Distribution], first: int = 0) -> Iterator[dict[str, Cell]]:
    """Yield the values of those parameters in each of the search's samples, from the one numbered `first`."""
    for sample in range(first, search.samples):
        if search.sampler == "tpe" and sample >= _RANDOM_BEFORE_TPE:
            yield dict.fromkeys(space, sample)
        else:
            yield {name: distributions.draw(each, search.seed, sample, name) for name, each in space.items()}
