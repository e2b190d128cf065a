"""`F.multi_head_attention_forward`, opened so that a `TorchFunctionMode` sees the linear layers inside it."""

import types
from typing import Any

from torch.nn import functional


def attention_body(*args: Any, **kwargs: Any) -> Any:
    """Run torch's own code, but without the first test, which would hand the whole call back to the mode."""
    function: Any = functional.multi_head_attention_forward
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    body = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body(*args, **kwargs)
