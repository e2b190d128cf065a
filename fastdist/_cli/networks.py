"""The command's networks. Checkpoints depend on the order of their layers."""

import importlib.util
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fastdist as fd
from fastdist import nn

Shape = tuple[int, ...]

# Training keeps at least the weights, their gradient, their average and a checkpoint's copy.
_COPIES_OF_WEIGHTS = 4


class _LayerFactory:
    """Makes layers of one dtype, with a seed each. No layer has a bias before a batch norm."""

    def __init__(self, dtype: str, seed: int, memory: int) -> None:
        self._dtype, self._seeds, self._memory = dtype, itertools.count(100 * seed), memory

    def __call__(self, kind: Any, *sizes: int, bias: bool = False, **options: Any) -> nn.Layer:
        needed = _COPIES_OF_WEIGHTS * math.prod(sizes) * np.dtype(self._dtype).itemsize
        if needed > self._memory:  # even making it could get the process killed
            raise fd.SettingError(
                f"On examples this large, --model has a layer of {math.prod(sizes):,} weights, and needs "
                f"at least {needed / 1e9:,.2f} GB of memory on each rank, which has "
                f"{self._memory / 1e9:,.2f} GB. Make them smaller (with --image-size, for a folder of "
                "pictures), or use --model resnet or cnn1d, whose weights do not grow with them."
            )
        return kind(*sizes, bias=bias, dtype=self._dtype, seed=next(self._seeds), **options)

    def norm(self, channels: int, activation: str | None = "relu") -> nn.Layer:
        return nn.BatchNorm(channels, activation=activation, dtype=self._dtype)


def _mlp(shape: Shape, outputs: int, make: _LayerFactory) -> Iterator[nn.Layer]:
    yield from _dense_layers((math.prod(shape), 512, 256), outputs, make)


def _cnn(shape: Shape, outputs: int, make: _LayerFactory) -> Iterator[nn.Layer]:
    height, width, channels = shape
    if min(height, width) < 4:
        raise fd.SettingError(
            f"--model cnn needs images of at least 4x4, not {height}x{width}. Use --model mlp."
        )
    for before, after in itertools.pairwise((channels, 32, 64)):
        yield from (make(nn.Conv2D, before, after, 3), make.norm(after), nn.MaxPool2D(2))
    yield from _dense_layers(((height // 4) * (width // 4) * 64, 128), outputs, make)


def _cnn1d(shape: Shape, outputs: int, make: _LayerFactory) -> Iterator[nn.Layer]:
    length, channels = shape
    if length < 4:
        raise fd.SettingError(
            f"--model cnn1d needs signals of at least 4 values, not {length}. Use --model mlp."
        )
    for before, after in itertools.pairwise((channels, 32, 64)):
        yield from (make(nn.Conv1D, before, after, 7), make.norm(after), nn.MaxPool1D(2))
    yield from (make(nn.Conv1D, 64, 64, 7), make.norm(64), nn.GlobalAveragePool())
    yield make(nn.Dense, 64, outputs, bias=True)


def _resnet(shape: Shape, outputs: int, make: _LayerFactory) -> Iterator[nn.Layer]:
    yield from (make(nn.Conv2D, shape[2], 16, 3), make.norm(16))
    for before, after in itertools.pairwise([16] * 4 + [32] * 3 + [64] * 3):
        stride = after // before
        first = make(nn.Conv2D, before, after, 3, stride=stride), make.norm(after)
        body = nn.Sequential(*first, make(nn.Conv2D, after, after, 3), make.norm(after, None))
        shortcut = None
        if stride > 1:
            shortcut = nn.Sequential(make(nn.Conv2D, before, after, 1, stride=stride), make.norm(after, None))
        yield from (nn.Residual(body, shortcut), nn.ReLU())
    yield from (nn.GlobalAveragePool(), make(nn.Dense, 64, outputs, bias=True))


def _dense_layers(widths: Shape, outputs: int, make: _LayerFactory) -> Iterator[nn.Layer]:
    yield nn.Flatten()
    for before, after in itertools.pairwise(widths):
        yield from (make(nn.Dense, before, after), make.norm(after))
    yield make(nn.Dense, widths[-1], outputs, bias=True)


class Network(NamedTuple):
    layers: Callable[[Shape, int, _LayerFactory], Iterator[nn.Layer]]
    takes: str | None  # "images" or "signals"
    summary: str


NETWORKS = {
    "mlp": Network(_mlp, None, "dense layers of 512 and 256, for any data"),
    "cnn": Network(_cnn, "images", "two convolutions and a dense layer, for images"),
    "cnn1d": Network(_cnn1d, "signals", "three 1-D convolutions, for signals"),
    "resnet": Network(_resnet, "images", "ResNet-20, for images"),
}


def build_network(
    name: str, shape: Shape, outputs: int, *, dtype: str = "float32", seed: int = 0, memory: int = sys.maxsize
) -> Any:
    """Build one of NETWORKS, or call a FILE.py:FUNCTION. `memory` is the bytes that training may take."""
    if name in NETWORKS:
        return nn.Sequential(*NETWORKS[name].layers(shape, outputs, _LayerFactory(dtype, seed, memory)))
    file, _, function = name.rpartition(":")
    fd.set_seed(seed)
    try:
        build = _function_in(Path(file), function)
        torch = sys.modules.get("torch")
        if torch is not None:  # the file has imported it
            torch.manual_seed(seed)
        network = build(shape, outputs)
    except fd.SettingError:
        raise
    except Exception as error:
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(Path(file).absolute())
        ]
        where = f"line {lines[-1]} of {file}" if lines else name
        raise fd.SettingError(f"{where} raised {type(error).__name__}: {error}") from error
    torch = sys.modules.get("torch")  # the function itself may have imported it
    is_module = torch is not None and isinstance(network, torch.nn.Module)
    if not (is_module or isinstance(network, nn.Layer)):
        raise fd.SettingError(
            f"{name} returned a {type(network).__name__}, but must return a fastdist.nn.Layer or a "
            "torch.nn.Module."
        )
    return network


def _function_in(path: Path, name: str) -> Callable[[Shape, int], Any]:
    spec = importlib.util.spec_from_file_location("_fastdist_network", path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise fd.SettingError(f"there is no file {path}, in which to find the function {name}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))  # it may import its neighbours
    spec.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        raise fd.SettingError(
            f"{path} has no function {name}. It needs `def {name}(example_shape, outputs):`."
        )
    return function
