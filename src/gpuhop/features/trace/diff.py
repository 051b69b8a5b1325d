"""A `Difference` is what changed between two profiles."""

from collections.abc import Callable
from typing import NamedTuple

from ...remote.system import formatting
from ...remote.system.files import Json
from .measures import Measures, Tally
from .profile import Profile
from .tables import Cell, Table, microseconds, name, number, share, time

_TOLERANCE = 0.02  # A relative change up to this counts as none.
_PARTS: dict[str, Callable[[Measures], Tally]] = {
    "kernel": lambda rank: rank.kernels,
    "copy": lambda rank: rank.copies,
    "operator": lambda rank: rank.operators,
}
_FIGURES = {
    "whole": "whole",
    "span": "GPU span",
    "idle": "GPU idle",
    "idle_for_data": "GPU idle while loading data",
    "kernel_total": "kernels",
    "compute": "compute",
    "memory": "copies",
    "exposed_comm": "exposed communication",
    "loading": "loading data",
}


class Change(NamedTuple):
    """A `Change` is the time and the calls of one kernel, copy or operator in profiles A and B."""

    kind: str
    name: str
    a: float
    b: float
    calls_a: float
    calls_b: float

    @property
    def delta(self) -> float:
        return self.b - self.a

    @property
    def status(self) -> str:
        if not (self.calls_a and self.calls_b):
            return "appeared" if self.calls_b else "went"
        return "slower" if self.delta > 0 else "faster"


class _Side:
    """A `_Side` is a profile's figures per GPU or rank, and perhaps per step, so that runs of unlike size compare."""

    def __init__(self, profile: Profile, per_step: bool) -> None:
        steps = len(profile.steps) if per_step else 1
        gpus, ranks = steps * (len(profile.devices) or 1), steps * len(profile.ranks)
        self.parts: dict[tuple[str, str], tuple[float, float]] = {}
        for kind, part in _PARTS.items():
            tally = profile.tally(part)
            divisor = ranks if kind == "operator" else gpus
            self.parts |= {(kind, key): (tally.total[key] / divisor, n / divisor) for key, n in tally.count.items()}
        self.figures: dict[str, float] = {
            **{key: getattr(profile.gpu, key) / gpus for key in _FIGURES if key in profile.gpu._fields},
            "whole": profile.whole / steps,
            "kernel_total": sum(rank.kernels.total.total() for rank in profile.ranks) / gpus,
            "loading": sum(rank.loading for rank in profile.ranks) / ranks,
        }


class Difference:
    """A `Difference` compares profile B with profile A, per step if they have different numbers of steps."""

    def __init__(self, a: Profile, b: Profile) -> None:
        self.steps = len(a.steps), len(b.steps)
        self.per_step = all(self.steps) and self.steps[0] != self.steps[1]
        self.warnings = a.warnings + b.warnings
        if any(self.steps) and not all(self.steps):
            self.warnings.append("only one of the two marks its steps, so their totals are compared")
        if bool(a.devices) != bool(b.devices):
            self.warnings.append("only one of the two has GPU work")
        self._has_gpu = bool(a.devices or b.devices)
        before, after = _Side(a, self.per_step), _Side(b, self.per_step)
        self.figures = {key: (before.figures[key], after.figures[key]) for key in _FIGURES}
        self.whole = before.figures["whole"]
        self.percent = 100 * (after.figures["whole"] - self.whole) / (self.whole or 1)
        changes = []
        for key in sorted(before.parts.keys() | after.parts.keys()):
            (time_a, calls_a), (time_b, calls_b) = before.parts.get(key, (0, 0)), after.parts.get(key, (0, 0))
            if round(time_a - time_b) or not (calls_a and calls_b):
                changes.append(Change(*key, time_a, time_b, calls_a, calls_b))
        self.changes = sorted(changes, key=lambda change: -abs(change.delta))

    def headline(self) -> list[str]:
        """Return the few sentences that summarise the comparison."""
        a, b = self.figures["whole"]
        if abs(self.percent) >= 0.05:
            how = f"{share(abs(b - a), a or 1).text} {'slower' if b > a else 'faster'} than"
        else:
            how = "as fast as"
        per = f" a step ({formatting.count(self.steps[1], 'step')} against {self.steps[0]})" if self.per_step else ""
        lines = [f"B is {how} A: {time(b).text} against {time(a).text}{per}."]
        if self._has_gpu:
            lines.append(
                f"GPU idle time {self._describe_change('idle')}, while kernels {self._describe_change('kernel_total')}."
            )
        for key in ("exposed_comm", "memory", "loading"):
            if abs(self.figures[key][1] - self.figures[key][0]) > _TOLERANCE * self.whole:
                lines.append(f"Time in {_FIGURES[key]} {self._describe_change(key)}.")
        for kinds in (("kernel", "copy"), ("operator",)):
            large = [each for each in self.changes if each.kind in kinds and abs(each.delta) > _TOLERANCE * self.whole]
            if large:
                named = (
                    f"{name(each.name, 60).text} ({each.status}, {time(each.delta, '+').text})" for each in large[:3]
                )
                lines.append(f"Most changed on the {'GPU' if 'kernel' in kinds else 'CPU'}: {'; '.join(named)}.")
        return lines

    def _describe_change(self, key: str) -> str:
        """Describe how a figure changed, as in "halved (2.00 s to 1.00 s)"."""
        a, b = self.figures[key]
        if abs(b - a) <= _TOLERANCE * a:
            verb = "stayed the same"
        elif a and 0.45 <= b / a <= 0.55:
            verb = "halved"
        elif a and 1.9 <= b / a <= 2.1:
            verb = "doubled"
        elif a:
            verb = f"{'rose' if b > a else 'fell'} by {share(abs(b - a), a).text}"
        else:
            verb = "appeared"
        return f"{verb} ({time(a).text} to {time(b).text})"

    def tables(self, top: int) -> list[Table]:
        def times(a: float, b: float) -> list[Cell]:
            return [time(a), time(b), time(b - a, "+"), share(b - a, self.whole, "+")]

        def row(each: Change) -> list[Cell]:
            calls = number(each.calls_b).text
            if each.calls_a != each.calls_b:
                calls = f"{number(each.calls_a).text} to {calls}"
            return [*times(each.a, each.b), Cell(calls, each.calls_b), name(each.status), name(each.name, 60)]

        columns = ["A", "B", "CHANGE", "OF WHOLE"]
        figures = [[name(_FIGURES[key]), *times(*pair)] for key, pair in self.figures.items() if any(pair)]
        gpu = [each for each in self.changes if each.kind != "operator"]
        cpu = [each for each in self.changes if each.kind == "operator"]
        found = [
            Table("Figures", ["PER STEP" if self.per_step else "IN ALL", *columns], figures),
            Table("Kernels and copies", [*columns, "CALLS", "HOW", "KERNEL OR COPY"], list(map(row, gpu[:top]))),
            Table("Operators, by self time", [*columns, "CALLS", "HOW", "OPERATOR"], list(map(row, cpu[:top]))),
        ]
        return [table for table in found if table.rows]

    def as_json(self) -> Json:
        return {
            "verdict": " ".join(self.headline()),
            "change_percent": self.percent,
            "per_step": self.per_step,
            **{
                side: {"steps": self.steps[at]} | {f"{k}_us": microseconds(v[at]) for k, v in self.figures.items()}
                for at, side in enumerate("ab")
            },
            "changes": [
                {
                    "kind": each.kind,
                    "name": each.name,
                    "status": each.status,
                    "a_us": microseconds(each.a),
                    "b_us": microseconds(each.b),
                    "change_us": microseconds(each.delta),
                    "percent_of_whole": share(each.delta, self.whole).value,
                    "a_count": each.calls_a,
                    "b_count": each.calls_b,
                }
                for each in self.changes
            ],
            "warnings": self.warnings,
        }
