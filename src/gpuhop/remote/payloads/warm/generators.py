"""Give each forked task the random generators that a fresh import would have made.

One that the imports left unseeded gets a new seed in every task, and one that they seeded stays as it is.
"""

import contextlib
import gc
import hashlib
import importlib
import json
import os
import pickle
import random
import sys
import time
from typing import Any, Dict, Iterator, List, Optional, Set

from ...jobdir import payloads

_MARK = "gpuhop-generators "
_SMALLEST_RANDOM_TORCH_SEED = 1 << 32


class Generators:
    """This class tracks the server's random generators, and which of them the imports left unseeded."""

    def __init__(self) -> None:
        self._known: Dict[int, Any] = {}  # By id.
        self._states: Dict[int, str] = {}  # As they were at the last call of `classify`.
        self._unseeded: Set[int] = set()
        self._seeded_by_system: Dict[int, Any] = {}
        self._entropy: Set[int] = set()
        self._seeded_global_state: Any = None
        self._record(_global_random(), is_unseeded=True)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Record where the imports in this block take their seeds from the system."""
        module: Any = random
        seed, urandom = random.Random.seed, module._urandom

        def recording_seed(generator: Any, a: Any = None, *arguments: Any, **keywords: Any) -> None:
            if random.Random.seed is recording_seed:  # A library may keep this function.
                self._seeded_by_system[id(generator)] = generator if a is None else None
            seed(generator, a, *arguments, **keywords)

        def recording_urandom(size: int) -> bytes:
            data: bytes = urandom(size)
            self._entropy.add(int.from_bytes(data, "big"))
            return data

        module.Random.seed, module._urandom = recording_seed, recording_urandom
        try:
            yield
        finally:
            module.Random.seed, module._urandom = seed, urandom

    def have_changed(self) -> bool:
        """Tell whether a generator has been seeded or drawn from since `classify`."""
        return any(_state(generator) != self._states[key] for key, generator in self._known.items())

    def classify(self, imported: List[str]) -> bool:
        """Decide which generators are unseeded, and return whether that could be done.

        Call this before the new objects are frozen.
        """
        undecided = []
        for generator in [*self._known.values(), *_find_all()]:
            if self._states.get(id(generator)) != _state(generator):
                self._record(generator, self._is_surely_unseeded(generator))
                if id(generator) not in self._unseeded:
                    undecided.append(generator)
        # A seed may be a constant, or come from the clock. Only a second import can tell.
        repeated = _states_in_another_process(imported) if undecided else []
        if repeated is None:
            return False
        self._unseeded.update(id(each) for each in undecided if self._states[id(each)] not in repeated)
        self._seeded_by_system.clear()
        self._seeded_global_state = None if id(_global_random()) in self._unseeded else random.getstate()
        return True

    def renew(self) -> None:
        """Reseed the unseeded generators. Call this in each fork."""
        for key in self._unseeded:
            _reseed(self._known[key])
        if self._seeded_global_state:  # Python itself seeds this one anew in a fork.
            random.setstate(self._seeded_global_state)

    def _record(self, generator: Any, is_unseeded: bool) -> None:
        self._known[id(generator)] = generator
        self._states[id(generator)] = _state(generator)
        self._unseeded.discard(id(generator))
        if is_unseeded:
            self._unseeded.add(id(generator))

    def _is_surely_unseeded(self, generator: Any) -> bool:
        if isinstance(generator, random.Random):
            return self._seeded_by_system.get(id(generator)) is generator
        if generator is _global_torch():
            return bool(generator.initial_seed() >= _SMALLEST_RANDOM_TORCH_SEED)
        bits = getattr(generator, "_bit_generator", generator)
        entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
        return isinstance(entropy, int) and entropy in self._entropy


def main() -> None:
    """Import the modules that standard input names, and print the state of every generator."""
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    for name in request["modules"]:
        importlib.import_module(name)
    os.write(1, f"\n{_MARK}{json.dumps([_state(generator) for generator in _find_all()])}\n".encode())


def _states_in_another_process(modules: List[str]) -> Optional[List[str]]:
    """Import the modules in a new Python and return its generators' states, or None if that fails."""
    import subprocess

    time.sleep(1 - time.time() % 1)  # A seed from the clock may count whole seconds.
    runner = os.path.dirname(sys.modules[payloads.PACKAGE].__path__[0])
    argv = [sys.executable, "-c", payloads.boot(ascii(runner), "warm.generators")]
    request = json.dumps({"path": sys.path, "modules": modules}).encode()
    output = subprocess.run(argv, input=request, stdout=subprocess.PIPE).stdout.decode(errors="replace")
    return next((json.loads(line[len(_MARK) :]) for line in output.splitlines() if line.startswith(_MARK)), None)


def _find_all() -> List[Any]:
    """Return the generators among the objects that are not frozen. Of NumPy's, that is what holds the state."""
    numpy_random = sys.modules.get("numpy.random")
    bases = (random.Random, *(getattr(numpy_random, name, random.Random) for name in ("RandomState", "BitGenerator")))
    objects = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, objects))
        if any(base in kind.__mro__ for base in bases) and random.SystemRandom not in kind.__mro__
    }
    found = [each for each in objects if type(each) in kinds]
    wrapped = {id(getattr(each, "_bit_generator", None)) for each in found}
    return [each for each in [*found, _global_torch()] if each is not None and id(each) not in wrapped]


def _global_random() -> Any:
    return random.random.__self__  # type: ignore[attr-defined]


def _global_torch() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _state(generator: Any) -> str:
    """Return a hash of the generator's state, or "" if that cannot be read."""
    try:
        if isinstance(generator, random.Random):
            state = generator.getstate()
        elif generator is _global_torch():
            state = generator.get_state().tolist()
        else:
            state = getattr(generator, "_bit_generator", generator).state
        return hashlib.sha256(pickle.dumps(state)).hexdigest()
    except Exception:  # A library's subclass may keep no state of its own.
        return ""


def _reseed(generator: Any) -> None:
    bits: Any = getattr(generator, "_bit_generator", generator)
    if isinstance(generator, random.Random) or generator is _global_torch():
        generator.seed()
    elif bits is not generator and type(bits).__name__ == "MT19937":
        generator.seed()  # This also drops the normal deviate that a RandomState keeps in reserve.
    else:
        bits.__init__()  # Setting its state would leave the seed from which it spawns others.
