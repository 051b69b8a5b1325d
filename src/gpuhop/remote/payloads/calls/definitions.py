"""This module gives the functions and classes that come with their code one lasting home in a worker.

Each call brings them again, with the values of their globals and attributes on the client. A value is set only if its
fingerprint has changed there. So what an initializer or an earlier call has stored in a global stays.
"""

import functools
import sys
from typing import Any, Callable, Dict

NAMESPACE = "__gpuhop_namespace__"  # Among the globals that a function is made with: which dict they are from.
FINGERPRINTS = "__gpuhop_fingerprints__"  # In the state of a function or a class, by the name of each value.

Values = Dict[str, Any]

_cached_functions: Dict[int, Any] = {}


def cached_function(key: int, parameters: Values, function: Any) -> Any:
    """Return this process's one `lru_cache` for the client's cached function that has that key."""
    return _cached_functions.setdefault(key, functools.lru_cache(**parameters)(function))


class Definitions:
    """These methods wrap those by which cloudpickle restores functions and classes."""

    def __init__(self, translate_path: Callable[[str], str]) -> None:
        self._translate_path = translate_path
        self._namespaces: Dict[int, Values] = {}
        self._fingerprints: Dict[object, Dict[str, int]] = {}  # By namespace or by class.

    def make_function(self, make: Any, code: Any, namespace: Values, *more: object) -> Any:
        key = namespace[NAMESPACE]
        if key not in self._namespaces:
            self._namespaces[key] = dict(namespace)
            if namespace.get("__file__"):
                self._namespaces[key]["__file__"] = self._translate_path(namespace["__file__"])
        return make(code, self._namespaces[key], *more)

    def restore_function(self, set_state: Any, function: Any, state: Any) -> None:
        slots = state[1]
        slots["__globals__"].pop("__file__", None)  # The namespace has it, translated.
        namespace = function.__globals__
        changed = slots["__globals__"] = self._changed(namespace[NAMESPACE], slots["__globals__"], slots, namespace)
        set_state(function, state)
        if function.__module__ == "__main__":  # A notebook may have defined one of them anew.
            main = vars(sys.modules["__main__"])
            main.update({name: value for name, value in changed.items() if name in main and callable(value)})
        _add_to_main(function)

    def restore_class(self, set_state: Any, kind: type, state: Any) -> None:
        attributes, slots = state
        set_state(kind, (self._changed(kind, attributes, slots, {}), slots))
        _add_to_main(kind)

    def _changed(self, owner: object, values: Values, slots: Values, present: Values) -> Values:
        """Return the values that differ from those which the owner was last sent.

        A value that is sent for the first time does not replace one that the worker has made `present` by itself.
        """
        fingerprints = slots.pop(FINGERPRINTS, None)
        if fingerprints is None:
            return values
        known = self._fingerprints.setdefault(owner, {})
        changed = {
            name: value
            for name, value in values.items()
            if (known[name] != fingerprints[name] if name in known else name not in present)
        }
        known.update(fingerprints)
        return changed


def _add_to_main(definition: Any) -> None:
    """Put what the client's script defined in `__main__`, where `torch.save` and `multiprocessing` look it up."""
    if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
        vars(sys.modules["__main__"]).setdefault(definition.__qualname__, definition)
