"""This module pickles functions and arguments, so that the job's Python can load them."""

import functools
import importlib
import marshal
import os
import random
import re
import sys
import types
import weakref
from typing import Any, NamedTuple, Protocol

import cloudpickle
import xxhash

from ...remote.jobdir import calls
from ...remote.payloads.calls import definitions, tensors
from ...remote.payloads.warm import modules

_STEADY_MARSHAL_VERSION = 2  # The bytes of later ones depend on reference counts.

sent_classes: "weakref.WeakSet[type]" = weakref.WeakSet()  # Those that were pickled by value.


class Sink(Protocol):
    """A pickler writes to a sink."""

    def write(self, chunk: bytes, /) -> object: ...


class Identities:
    """This numbers objects, and keeps them alive, since Python gives the `id` of a dead object to another."""

    def __init__(self) -> None:
        self._objects: dict[int, object] = {}

    def number(self, thing: object) -> int:
        self._objects[id(thing)] = thing
        return id(thing)


class _Module(NamedTuple):
    """A `_Module` unpickles as the module of that name."""

    name: str

    def __reduce__(self) -> Any:
        return importlib.import_module, (self.name,)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler also records the modules that values need, and whether they hold code or a random generator."""

    def __init__(self, sink: Sink, identities: Identities, with_fingerprints: bool) -> None:
        """`with_fingerprints` is for a process that loads several calls. See `payloads/calls/definitions.py`."""
        super().__init__(sink, protocol=calls.PROTOCOL)
        self._identities = identities
        self._with_fingerprints = with_fingerprints
        self._registered: list[types.ModuleType] = []
        self.by_value: str | None = None  # The name of the first function or class that is pickled with its code.
        self.modules: dict[str, None] = {}
        self.has_copied_a_generator = False

    def dump(self, value: object) -> None:
        """Write a pickle. What it has in common with this pickler's earlier ones stays one object."""
        try:
            super().dump(value)
        finally:
            while self._registered:
                cloudpickle.unregister_pickle_by_value(self._registered.pop())

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.CodeType):  # cloudpickle would drop the name of its file.
            self.by_value = self.by_value or thing.co_name
            return marshal.loads, (marshal.dumps(thing),)
        if type(thing) is functools._lru_cache_wrapper and not _is_importable(thing.__module__):
            # It would be pickled by name, which the job could not look up.
            key = self._identities.number(thing)
            return definitions.cached_function, (key, thing.cache_parameters(), thing.__wrapped__)
        if tensors.is_small_view(thing):
            return tensors.reduce_view(thing)
        if _is_generator(thing):
            if owner := _library_attribute(thing):  # The call must use that library's own, not a copy.
                self.modules[owner[0]] = None
                return getattr, (_Module(owner[0]), owner[1])
            self.has_copied_a_generator = True
        if isinstance(thing, types.ModuleType):
            self._note_module(thing.__name__)
        elif isinstance(thing, types.FunctionType | type):
            return self._reduce_definition(thing)
        return super().reducer_override(thing)

    def _reduce_definition(self, definition: types.FunctionType | type) -> Any:
        """Reduce a function or a class, to its name if the job can import it, and otherwise to its code."""
        self._note_module(definition.__module__)
        reduced = super().reducer_override(definition)
        if reduced is NotImplemented or len(reduced) == 2:  # The short form is that of a built-in type.
            return reduced
        self.by_value = self.by_value or definition.__qualname__
        _, arguments, (attributes, slots), *_ = reduced
        if isinstance(definition, type):
            sent_classes.add(definition)
        else:
            arguments[1][definitions.NAMESPACE] = self._identities.number(definition.__globals__)
        if self._with_fingerprints:
            values = attributes if isinstance(definition, type) else slots["__globals__"]
            slots[definitions.FINGERPRINTS] = {name: self._fingerprint(value) for name, value in values.items()}
        return reduced

    def _fingerprint(self, value: object) -> int:
        """Return a number that changes when the value does."""
        digest = xxhash.xxh3_64()
        _FingerprintPickler(types.SimpleNamespace(write=digest.update), self._identities).dump(value)
        return digest.intdigest()

    def _note_module(self, name: str | None) -> None:
        """Record a module that the job is to import, or have one that it cannot import pickled with its code."""
        if name in (None, "__main__") or name not in sys.modules:
            return
        if not _is_importable(name):
            if name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._registered.append(sys.modules[name])
        elif not re.match(r"(builtins|cloudpickle|gpuhop)(\.|$)", name):
            self.modules[name] = None


class _FingerprintPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler leaves out the globals of functions and the attributes of classes, which have their own."""

    def __init__(self, sink: Any, identities: Identities) -> None:
        super().__init__(sink, calls.PROTOCOL)
        self._identities = identities

    def reducer_override(self, thing: Any) -> Any:
        if thing is _parts:
            return NotImplemented
        if isinstance(thing, types.FunctionType):
            state = thing.__defaults__, thing.__kwdefaults__, thing.__closure__, vars(thing)
            code = marshal.dumps(thing.__code__, _STEADY_MARSHAL_VERSION)
            return _parts, (code, self._identities.number(thing.__globals__)), state
        if isinstance(thing, type | types.ModuleType | functools._lru_cache_wrapper):
            return _parts, (self._identities.number(thing),)
        if tensors.is_small_view(thing):
            return tensors.reduce_view(thing)
        return NotImplemented


def _parts(*parts: object) -> None:
    """Stand for an object in a pickle that is only hashed."""


def _is_importable(name: str) -> bool:
    """Tell whether importing that name anew would give the module that this program has under it."""
    path = modules.file_of(sys.modules.get(name))
    if name == "__main__" or not path:
        return name != "__main__"
    return modules.is_library(name, path) or _imports_from(name, path)


@functools.cache
def _imports_from(name: str, path: str) -> bool:
    """Tell whether the import system finds that file for the name. It does not for one that was loaded by its path."""
    package = name.rpartition(".")[0]
    search = getattr(sys.modules.get(package), "__path__", None)
    if package and (search is None or not _is_importable(package)):
        return False
    for finder in sys.meta_path:
        if spec := finder.find_spec(name, search):
            return bool(spec.origin) and os.path.realpath(spec.origin or "") == os.path.realpath(path)
    return False


def _is_generator(thing: object) -> bool:
    """Tell whether this is a random generator of Python's or of NumPy's."""
    numpy_kinds = (getattr(sys.modules.get("numpy.random"), name, None) for name in ("RandomState", "Generator"))
    return issubclass(type(thing), (random.Random, *filter(None, numpy_kinds)))


def _library_attribute(generator: object) -> tuple[str, str] | None:
    """Return the module and the name under which a library keeps this generator, if one does."""
    return next(
        ((module, name) for module, name, kept in _library_generators(len(sys.modules)) if kept is generator), None
    )


@functools.lru_cache(maxsize=1)
def _library_generators(module_count: int) -> list[tuple[str, str, object]]:
    """Return the module, name and value of each random generator that an imported library keeps.

    `module_count` only keys the cache, so that the list is made again after an import. A generator's own module comes
    before those that import it.
    """
    libraries = [
        (name, each) for name, each in list(sys.modules.items()) if modules.is_library(name, modules.file_of(each))
    ]
    return [
        (name, attribute, value)
        for name, library in libraries
        for attribute, value in list(object.__getattribute__(library, "__dict__").items())
        if name != "__main__" and _is_generator(value)
    ]
