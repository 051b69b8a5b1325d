"""These functions pickle a view of a PyTorch tensor without the rest of the tensor, which PyTorch would include."""

import functools
import operator
import sys
from typing import Any

from ...jobdir import calls

_SMALL_STORAGE_BYTES = 4096


class _Call:
    """This object unpickles as what the function returns for the arguments."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


def is_small_view(thing: Any) -> bool:
    """Tell whether this is a plain tensor that uses at most half of a large storage."""
    torch: Any = sys.modules.get("torch")
    if type(thing) is not getattr(torch, "Tensor", None) or not hasattr(thing, "untyped_storage"):
        return False
    if thing.layout != torch.strided or thing.is_quantized or thing.is_nested or thing.is_meta or vars(thing):
        return False
    stored: int = thing.untyped_storage().nbytes()
    return stored > _SMALL_STORAGE_BYTES and stored >= 2 * thing.numel() * thing.element_size()


def reduce_view(view: Any) -> Any:
    """Return what pickles a copy of the view's own elements."""
    import ctypes

    torch: Any = sys.modules["torch"]
    copy = view.detach().clone(memory_format=torch.contiguous_format)
    if copy.device.type != "cpu" or not copy.numel() or view.requires_grad:
        return copy.requires_grad_(view.requires_grad).__reduce_ex__(calls.PROTOCOL)
    # PyTorch's own pickle holds the copy's address, so a view that many calls share would differ every time.
    data = bytearray((ctypes.c_char * (copy.numel() * copy.element_size())).from_address(copy.data_ptr()))
    flat = _Call(functools.partial(torch.frombuffer, dtype=copy.dtype), data)
    return operator.methodcaller("clone"), (_Call(operator.methodcaller("reshape", tuple(copy.shape)), flat),)
