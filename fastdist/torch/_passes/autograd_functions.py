"""Having a mode see the calls of autograd functions, which torch does not show it."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, handle_torch_function


class AutogradFunction:
    """The `apply` of a subclass of `torch.autograd.Function`, as a function that a mode can be given."""

    def __init__(self, kind: Any) -> None:
        self.kind, self.__name__ = kind, kind.__name__
        self._apply = super(_SingleLevelFunction, kind).apply  # type: ignore[misc]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._apply(*args, **kwargs)


function_of = functools.lru_cache(maxsize=1024)(AutogradFunction)


@contextlib.contextmanager
def shown_to(mode: TorchFunctionMode) -> Iterator[None]:
    """Give the mode each autograd function that this thread calls in a block, as an `AutogradFunction`."""
    thread = threading.get_ident()

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        is_on = threading.get_ident() == thread and torch._C._is_torch_function_mode_enabled()
        if is_on and mode in _get_current_function_mode_stack():  # type: ignore[no-untyped-call]
            return handle_torch_function(function_of(kind), (), *args, **kwargs)
        return function_of(kind)(*args, **kwargs)

    # `Function.apply` looks this up at each call, also where a user has kept the bound method.
    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]
