"""These functions read the `parameters` of a W&B sweep file. Each raises ValueError for what it cannot honour."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....config import text_files
from ....model import distributions, grid
from ....model.spelling import suggestion
from ....remote.search.space import Distribution
from ....remote.system.files import Json

_KEYS_OF_KIND = {
    "constant": ("value",),
    "categorical": ("values",),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": ("min", "max"),
    "uniform": ("min", "max"),
    "log_uniform": ("min", "max"),
    "log_uniform_values": ("min", "max"),
    "inv_log_uniform": ("min", "max"),
    "inv_log_uniform_values": ("min", "max"),
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
_QUANTIZED = ("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta")
_DEFAULTS = {"mu": 0, "sigma": 1, "a": 1, "b": 1, "q": 1}
_DEVIATIONS = 3  # How much of a normal distribution TPE searches, on each side.


class Parameter(NamedTuple):
    """This is one parameter of the file. It has either a list of values or a distribution."""

    path: list[str]  # The keys that lead to it through nested groups.
    values: dict[str, Any]  # Those that it lists, by their text.
    axis: list[Any] | None = None
    distribution: Distribution | None = None

    @property
    def name(self) -> str:
        return ".".join(self.path)


def read(section: object, method: str, warn: Callable[[str], None], path: tuple[str, ...] = ()) -> Iterator[Parameter]:
    """Yield the parameters of a section, and those of the groups within it."""
    where = ".".join(["parameters", *path])
    if not isinstance(section, dict) or not section:
        raise ValueError(f"`{where}` must name at least one parameter")
    for key, entry in section.items():
        name = text_files.to_native(str(key))
        if not name or {"{", "}"} & set(name):
            raise ValueError(f"{where}: '{name}' cannot be the name of a parameter")
        if isinstance(entry, dict) and list(entry) == ["parameters"]:
            yield from read(entry["parameters"], method, warn, (*path, name))
            continue
        try:
            yield _parameter([*path, name], entry, method, warn)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{where}.{name}: {error}") from None


def _parameter(path: list[str], entry: object, method: str, warn: Callable[[str], None]) -> Parameter:
    if not isinstance(entry, dict):
        raise ValueError("it needs `value`, `values`, or `min` and `max`")
    kind, is_quantized = _kind(entry)
    if kind in ("constant", "categorical", "categorical_w_probabilities"):
        return _listed(path, entry, method)
    numbers = {key: _number(entry, key) for key in (*_KEYS_OF_KIND[kind], "q")}
    if numbers["q"] <= 0:
        raise ValueError("`q` must be above 0")
    if "min" in numbers and numbers["min"] == numbers["max"] and kind not in ("log_uniform", "inv_log_uniform"):
        return _listed(path, {"value": numbers["min"]}, method)
    distribution = _distribution(kind, numbers)._replace(step=numbers["q"] if is_quantized else None)
    if method == "grid":
        return Parameter(path, {}, axis=_grid_values(distribution))
    if method == "bayes" and not distribution.is_bounded:
        distribution = _bounded(distribution)
        between = f"between {distribution.a:.4g} and {distribution.b:.4g}"
        warn(f"TPE takes no {kind} distribution, so it searches {'.'.join(path)} as {distribution.kind}, {between}")
    return Parameter(path, {}, distribution=distribution)


def _kind(entry: Json) -> tuple[str, bool]:
    """Return the name of an entry's distribution without any `q_`, and whether it had one."""
    name = str(entry.get("distribution") or _implied_kind(entry))
    is_quantized = name.startswith("q_") and name[2:] in _QUANTIZED
    kind = name[2:] if is_quantized else name
    if kind == "categorical" and "probabilities" in entry:
        kind = "categorical_w_probabilities"
    if kind not in _KEYS_OF_KIND:
        known = [*_KEYS_OF_KIND, *(f"q_{each}" for each in _QUANTIZED)]
        raise ValueError(f"the distribution `{name}` is not supported.{suggestion(name, known)}")
    keys = ["distribution", *_KEYS_OF_KIND[kind], *(["q"] if is_quantized else [])]
    if extra := [str(key) for key in entry if key not in keys]:
        raise ValueError(f"`{extra[0]}` is not supported with the distribution {name}.{suggestion(extra[0], keys)}")
    if missing := [key for key in _KEYS_OF_KIND[kind] if key not in entry and key not in _DEFAULTS]:
        raise ValueError(f"the distribution {name} needs `{missing[0]}`")
    return kind, is_quantized


def _implied_kind(entry: Json) -> str:
    if "value" in entry:
        return "constant"
    if "values" in entry:
        return "categorical"
    if "min" in entry and "max" in entry:
        return "int_uniform" if isinstance(entry["min"], int) and isinstance(entry["max"], int) else "uniform"
    raise ValueError("it needs `value`, `values`, or `min` and `max`")


def _number(entry: Json, key: str) -> float:
    value = entry.get(key, _DEFAULTS.get(key))
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"`{key}` must be a number, not {value!r}")
    return value


def _listed(path: list[str], entry: Json, method: str) -> Parameter:
    listed = [entry["value"]] if "value" in entry else entry["values"]
    if not isinstance(listed, list) or not listed:
        raise ValueError("`values` must be a list of at least one value")
    texts = [text_files.to_native(str(value)) for value in listed]
    values = dict(zip(texts, listed, strict=True))
    weights = entry.get("probabilities", [])
    if "probabilities" in entry:
        if method != "random":
            raise ValueError(f"`probabilities` is not supported with the method {method}")
        are_numbers = isinstance(weights, list) and all(isinstance(each, int | float) and each >= 0 for each in weights)
        if not are_numbers or len(weights) != len(listed) or not math.isclose(sum(weights), 1, abs_tol=1e-3):
            raise ValueError("`probabilities` must have a number for each value, and they must add up to 1")
    if method == "grid" or len(values) == 1:
        return Parameter(path, values, axis=list(values))
    return Parameter(path, values, distribution=Distribution("choice", choices=texts, weights=weights))


def _distribution(kind: str, numbers: dict[str, float]) -> Distribution:
    if kind in ("normal", "log_normal", "beta"):
        a, b = (numbers[key] for key in _KEYS_OF_KIND[kind])
        if b <= 0 or (kind == "beta" and a <= 0):
            raise ValueError("`a` and `b` must be above 0" if kind == "beta" else "`sigma` must be above 0")
        return Distribution(kind.replace("_", ""), a, b)
    low, high = numbers["min"], numbers["max"]
    if kind == "int_uniform":
        if low != int(low) or high != int(high):
            raise ValueError("int_uniform takes whole numbers")
        return distributions.bounded("randint", int(low), int(high))
    if kind == "log_uniform":  # Its bounds are natural logarithms.
        low, high = math.exp(low), math.exp(high)
    elif kind == "inv_log_uniform":  # Its bounds are the logarithms of the inverse.
        low, high = math.exp(-high), math.exp(-low)
    return distributions.bounded("uniform" if kind == "uniform" else "loguniform", low, high)


def _grid_values(distribution: Distribution) -> list[Any]:
    """Return the values that a grid takes from a distribution. As in W&B, q_uniform leaves out its `max`."""
    low, high, step = distribution.a, distribution.b, distribution.step
    if distribution.kind == "randint":
        return [[low, high, 0]]
    if distribution.kind != "uniform" or not step:
        raise ValueError("a grid takes only `value`, `values`, int_uniform and q_uniform")
    count = math.ceil(round((high - low) / step, 9))
    grid.check_total(count)
    values = (low + number * step for number in range(count))
    return [str(value if isinstance(value, int) else float(f"{value:.12g}")) for value in values]


def _bounded(distribution: Distribution) -> Distribution:
    """Return a distribution with bounds, which covers nearly all of one that has none."""
    if distribution.kind == "beta":
        return distribution._replace(kind="uniform", a=0.0, b=1.0)
    low, high = distribution.a - _DEVIATIONS * distribution.b, distribution.a + _DEVIATIONS * distribution.b
    if distribution.kind == "normal":
        return distribution._replace(kind="uniform", a=low, b=high)
    return distribution._replace(kind="loguniform", a=math.exp(low), b=math.exp(high))
