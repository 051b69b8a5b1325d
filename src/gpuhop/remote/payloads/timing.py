"""This module runs `gpuhop timeit` in the job's own Python. Its argument is the request, and it writes `RESULT`."""

import ast
import json
import linecache
import os
import sys
import time
import traceback
from types import CodeType
from typing import Any, Dict, List, Optional

RESULT = "timeit.json"  # In $GPUHOP_OUT.

_BATCH_SECONDS = 0.03  # Long enough that one wait for the device is lost in it.
_MAX_ROUNDS, _FEWEST_ROUNDS = 21, 5
_SECONDS_FOR_EACH = 3.0


class _KeepValues(ast.NodeTransformer):
    """This transformer assigns each bare expression to a name, since JAX can wait only for a referenced result."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        name = ast.Name(f"_gpuhop_value_{node.lineno}_{node.col_offset}", ast.Store())
        return ast.copy_location(ast.Assign([name], node.value), node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node


class _Statement:
    """A `_Statement` is a piece of the user's code, compiled into a loop that can be timed."""

    def __init__(self, source: str, name: str, names: Dict[str, Any]) -> None:
        self._names = names
        _compile(source, name)
        tree: Any = ast.parse("for _gpuhop_call in _gpuhop_calls: pass")
        tree.body[0].body = _KeepValues().visit(ast.parse(source, name)).body or tree.body[0].body
        self._loop = compile(ast.fix_missing_locations(tree), name, "exec")

    def time(self, calls: int) -> float:
        """Return the seconds that so many calls take in all, from an idle device to an idle device."""
        self._names["_gpuhop_calls"] = range(calls)
        _synchronise()
        began = time.perf_counter()
        exec(self._loop, self._names)
        _synchronise()
        return time.perf_counter() - began

    def calls_to_fill_a_batch(self) -> int:
        """Return the smallest power of two of calls that take at least `_BATCH_SECONDS`."""
        calls = 1
        # One slow batch may be a late compilation, so it takes two.
        while self.time(calls) < _BATCH_SECONDS or self.time(calls) < _BATCH_SECONDS:
            calls *= 2
        return calls


def main() -> None:
    request = json.loads(sys.argv.pop())
    try:
        result = _measure(request["setup"], request["statements"], request["repeat"], request["number"])
    except (Exception, SystemExit) as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        sys.exit(1)
    with open(f"{os.environ['GPUHOP_OUT']}/{RESULT}", "w") as file:
        json.dump(result, file)


def _measure(setup: str, sources: List[str], repeat: Optional[int], number: Optional[int]) -> Dict[str, Any]:
    """Run the setup and time the statements. `repeat` is the number of rounds, and `number` the calls in each."""
    names = vars(sys.modules["__main__"])
    statements = [_Statement(source, f"<statement {n}>", names) for n, source in enumerate(sources, 1)]
    exec(_compile(setup, "<setup>"), names)
    firsts = [statement.time(1) for statement in statements]
    calls = [number or statement.calls_to_fill_a_batch() for statement in statements]
    samples: List[List[float]] = [[] for _ in statements]
    deadline = time.monotonic() + _SECONDS_FOR_EACH * len(statements)
    for turn in range(repeat or _MAX_ROUNDS):
        if not repeat and turn >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        # In turns, and each time in another order, so that a drifting clock or a neighbour weighs on all alike.
        for offset in range(len(statements)):
            n = (turn + offset) % len(statements)
            samples[n].append(statements[n].time(calls[n]) / calls[n])
    rows = [{"first": first, "calls": count, "samples": each} for first, count, each in zip(firsts, calls, samples)]
    return {"devices": _device_names(), "statements": rows}


def _compile(source: str, name: str) -> CodeType:
    """Compile the source and put it in `linecache`, where tracebacks, Triton and TorchScript look for it."""
    linecache.cache[name] = (len(source), None, (source + "\n").splitlines(True), name)
    return compile(source, name, "exec")


def _synchronise() -> None:
    """Wait until PyTorch and JAX have finished all queued work."""
    torch: Any = sys.modules.get("torch")
    if torch:
        for device in _cuda_devices():
            torch.cuda.synchronize(device)
        if sys.platform == "darwin" and torch.backends.mps.is_available():
            torch.mps.synchronize()
    platforms = _jax_platforms()
    if platforms:
        jax = sys.modules["jax"]
        for array in [array for platform in platforms for array in jax.live_arrays(platform)]:
            array.block_until_ready()
        jax.effects_barrier()


def _cuda_devices() -> List[int]:
    """Return the CUDA devices that are in use. Waiting for any other would create a context on it."""
    torch: Any = sys.modules.get("torch")
    if not torch or not torch.cuda.is_initialized():
        return []
    is_used = getattr(torch._C, "_cuda_hasPrimaryContext", lambda device: True)
    return [device for device in range(torch.cuda.device_count()) if is_used(device)]


def _jax_platforms() -> List[Optional[str]]:
    """Return the JAX platforms in use. Asking JAX itself would start it, and it would take most of the GPU's memory."""
    if "jax" not in sys.modules:
        return []
    return list(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", [None]))


def _device_names() -> List[str]:
    names = [sys.modules["torch"].cuda.get_device_name(device) for device in _cuda_devices()]
    if _jax_platforms() and not names:
        names = [device.device_kind for device in sys.modules["jax"].local_devices() if device.platform != "cpu"]
    return names
