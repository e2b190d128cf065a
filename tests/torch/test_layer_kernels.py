"""The kernels of convolutions and linear layers: their values against float64, and their bits."""

import functools
import itertools
import random
from dataclasses import dataclass, replace

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional

from fastdist import _core
from fastdist._backend import compiled
from fastdist._backend.layers import choices
from fastdist._comm.tree import leaf
from fastdist._util.threads import limited_to
from fastdist.torch._layers import convolution_for, linear_for, lookup, transposed_convolution_for
from tests.support.devices import instruction_set

TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-13}  # of the largest value


@dataclass
class Case:
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    arguments: tuple = ()
    transposed: bool = False

    def __repr__(self):
        layouts = [(tuple(tensor.shape), tensor.stride()) for tensor in (self.x, self.weight)]
        return f"Case({layouts}, bias={self.bias is not None}, {self.arguments}, {self.transposed=})"

    def kernel(self):
        find = linear_for if self.weight.ndim == 2 else convolution_for
        find = transposed_convolution_for if self.transposed else find
        return find(self.x, self.weight, self.bias, *self.arguments)

    def oracle(self, dy=None):
        """The outputs in float64 by torch; with `dy`, the three gradients too."""
        function = {2: functional.linear, 3: functional.conv1d, 4: functional.conv2d}[self.weight.ndim]
        outputs = len(self.weight)
        if self.transposed:
            function = {3: functional.conv_transpose1d, 4: functional.conv_transpose2d}[self.weight.ndim]
            outputs = self.weight.shape[1] * self.arguments[3]
        bias = torch.zeros(outputs) if self.bias is None else self.bias
        leaves = [
            tensor.double().contiguous().detach().requires_grad_() for tensor in (self.x, self.weight, bias)
        ]
        y = function(*leaves, *self.arguments)
        return y.detach() if dy is None else (y.detach(), *torch.autograd.grad(y, leaves, dy.double()))


def laid_out(tensor, rng):
    """The same values: contiguous, channels last, in any order of the axes, or as a slice."""
    kind = rng.randrange(5)
    if kind == 4:
        padded = tensor.new_full([2 * extent + 1 for extent in tensor.shape], torch.nan)
        steps = [slice(1, 1 + n) if rng.random() < 0.7 else slice(1, None, 2) for n in tensor.shape]
        return padded[tuple(steps)].copy_(tensor)
    order = list(range(tensor.ndim))
    if kind == 3:
        rng.shuffle(order)
    elif kind:
        order.append(order.pop(1))
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.ndim)])


def random_tensor(shape, dtype, rng):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return laid_out(torch.randn(shape, dtype=dtype, generator=generator), rng)


def random_case(rng, dtype):
    count = rng.randint(1, 7)
    kind = rng.choice(["linear", "any", "any", "grouped", "depthwise", "3×3", "3×3"])
    inputs, outputs = (rng.choice([1, 3, 8, 16, 17, 24, 32, 48, 64, 70, 96, 150]) for _ in range(2))
    if kind == "linear":
        inputs = rng.choice([inputs, inputs, 300, 2100])
        outputs = rng.choice([outputs, outputs, 300, 530])
        shapes, arguments = [(count, *rng.choice([(), (5,), (3, 50)]), inputs), (outputs, inputs)], ()
    elif kind == "3×3":
        inputs, outputs = (rng.choice([16, 32, 48, 64, 80, 144, 272]) for _ in range(2))
        picture = [rng.choice([3, 4, 5, 6, 8, 13, 22]) for _ in range(2)]
        shapes = [(count, inputs, *picture), (outputs, inputs, 3, 3)]
        arguments = 1, rng.choice([1, 1, 0, 2, (0, 3), "same"]), 1, 1
    else:
        axes, groups = rng.choice([1, 2, 2, 2]), 1
        if kind == "depthwise":
            groups, inputs, outputs = max(inputs, 4), 1, 1
        elif kind == "grouped":
            groups, inputs, outputs = rng.randint(2, 3), rng.choice([1, 8, 16, 20]), rng.choice([2, 16, 33])
        size, stride, padding, dilation = (
            tuple(rng.choice(values) for _ in range(axes))
            for values in ([1, 1, 2, 3, 3, 5, 7], [1, 1, 2, 3], [0, 1, 1, 2, 3], [1, 1, 1, 2])
        )
        least = [max(1, (size[i] - 1) * dilation[i] + 1 - 2 * padding[i]) for i in range(axes)]
        picture = [extent + rng.choice([0, 1, 4, 11]) for extent in least]
        shapes = [(count, groups * inputs, *picture), (groups * outputs, inputs, *size)]
        arguments = stride, padding, dilation, groups
    x, weight = (random_tensor(shape, dtype, rng) for shape in shapes)
    bias = torch.linspace(-2, 3, len(weight), dtype=dtype) if rng.random() < 0.5 else None
    case = Case(x, weight, bias, arguments)
    return (
        transpose_of(case, rng)
        if kind != "linear" and "same" not in arguments and rng.random() < 0.25
        else case
    )


def transpose_of(case, rng):
    stride, padding, dilation, groups = case.arguments
    x = random_tensor(case.oracle().shape, case.x.dtype, rng)
    bias = None if case.bias is None else torch.linspace(1, 2, case.x.shape[1], dtype=x.dtype)
    shortest = Case(x, case.weight, None, (stride, 0, 0, groups, dilation), True).oracle().shape[2:]
    paddings = padding if isinstance(padding, tuple) else (padding, padding)
    extra = tuple(
        n + 2 * pad - least for n, pad, least in zip(case.x.shape[2:], paddings, shortest, strict=True)
    )
    return Case(x, case.weight, bias, (stride, padding, extra, groups, dilation), True)


def random_cases(seed, count, dtype):
    """Cases that have a kernel, each with a gradient of its outputs."""
    rng = random.Random(seed)
    while count:
        case = random_case(rng, dtype)
        if case.kernel() is not None:
            yield case, random_tensor(case.oracle().shape, dtype, rng), rng
            count -= 1


def grains(edges, first=0):
    return [leaf(first + grain) for grain in range(len(edges) - 1)], edges


def run_passes(case, dy, channels_last=True, edges=None):
    kernel = case.kernel()
    y = kernel.forward(case.x, case.weight, case.bias, channels_last)
    dx = kernel.input_gradient(dy, case.weight, case.x)
    roots = kernel.parameter_gradients(case.x, dy, case.weight, True, *grains(edges or [0, len(dy)]))
    return y, dx, sum(root[1] for root in roots), sum(root[2] for root in roots)


def assert_close(results, expected, case):
    for name, result, oracle in zip(["y", "dx", "dweight", "dbias"], results, expected, strict=True):
        assert result.shape == oracle.shape, (name, case)
        error = (result - oracle).abs().max()
        assert error <= TOLERANCES[result.dtype] * oracle.abs().max(), (name, case)


def same_bits(a, b):
    return a.shape == b.shape and a.contiguous().numpy().tobytes() == b.contiguous().numpy().tobytes()


@pytest.fixture(autouse=True)
def one_torch_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def choose(monkeypatch):
    """Replace one of the functions in `choices`. The kernels that follow go to caches of the test's own."""

    def override(name, function):
        monkeypatch.setattr(choices, name, function)
        for cached in "_kernel", "_linear":
            monkeypatch.setattr(lookup, cached, functools.cache(getattr(lookup, cached).__wrapped__))

    return override


@pytest.fixture(autouse=True)
def small_groups_and_pieces(choose):
    choose("has_large_groups", lambda geometry: True)
    choose("values_in_a_piece", lambda geometry: 10_000)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_random_layers_match_a_float64_oracle(isa, dtype):
    for case, dy, rng in random_cases(f"{isa} {dtype}", 40, dtype):
        edges = [0, *sorted(rng.choices(range(len(dy) + 1), k=rng.randrange(4))), len(dy)]
        with limited_to(1):
            results = run_passes(case, dy, rng.random() < 0.5, edges)
        assert_close(results, case.oracle(dy), case)


@pytest.mark.parametrize("method", ["direct", "winograd 2", "winograd 4"])
@pytest.mark.parametrize(
    ("count", "inputs", "outputs", "side"),
    [(8, 32, 16, 40), (3, 192, 96, 13), (12, 208, 160, 15), (5, 528, 144, 4)],
)
def test_each_method_of_a_3x3_layer_holds_on_rectified_inputs(choose, method, count, inputs, outputs, side):
    """Their mean is what makes Winograd's transforms round most. The sizes reach every way of blocking."""
    choose("choose_method", lambda *_: method)
    choose("choose_gradient_method", lambda *_: method)
    rng = random.Random(inputs)
    shapes = (count, inputs, side, side), (outputs, inputs, 3, 3), (outputs,), (count, outputs, side, side)
    x, weight, bias, dy = (torch.randn(shape, generator=torch.Generator().manual_seed(1)) for shape in shapes)
    case, edges = Case(x.relu(), weight, bias, (1, 1)), [0, 1, count]
    with limited_to(1):
        results = run_passes(case, dy, edges=edges)
    assert_close(results, case.oracle(dy), case)
    with limited_to(2):
        other = replace(case, weight=weight.contiguous(memory_format=torch.channels_last))
        assert all(map(same_bits, run_passes(other, laid_out(dy, rng), edges=edges), results))


def test_bits_follow_neither_the_threads_nor_the_layouts():
    for case, dy, rng in random_cases(1, 40, torch.float32):
        edges = [0, len(dy) // 2, len(dy)]
        other = replace(case, x=laid_out(case.x, rng), weight=laid_out(case.weight, rng))
        with limited_to(1):
            expected = run_passes(case, dy, True, edges)
        with limited_to(rng.choice([2, 3, 4])):
            results = run_passes(other, laid_out(dy, rng), False, edges)
        assert all(map(same_bits, results, expected)), (case, other)


def test_an_example_has_the_same_bits_alone():
    for case, dy, rng in random_cases(2, 40, torch.float32):
        one = slice(index := rng.randrange(len(dy)), index + 1)
        with limited_to(1):
            y, dx, *_ = run_passes(case, dy)
            alone = run_passes(replace(case, x=case.x[one]), dy[one])
        assert same_bits(alone[0], y[one]) and same_bits(alone[1], dx[one]), case


def test_a_root_is_the_tree_sum_of_its_grains_alone():
    for case, dy, rng in random_cases(3, 40, torch.float32):
        kernel = case.kernel()
        nodes, edges = grains([0, *sorted(rng.choices(range(len(dy) + 1), k=5)), len(dy)], rng.randrange(4))
        expected = []
        for node, (start, stop) in zip(nodes, itertools.pairwise(edges), strict=True):
            with limited_to(1):
                [root] = kernel.parameter_gradients(
                    case.x[start:stop], dy[start:stop], case.weight, True, [node], [0, stop - start]
                )
            while expected and _core.parent_of(expected[-1][0], root[0]):
                left = expected.pop()
                root = _core.parent_of(left[0], root[0]), left[1] + root[1], left[2] + root[2]
            expected.append(root)
        with limited_to(rng.choice([1, 2])):
            roots = kernel.parameter_gradients(case.x, dy, case.weight, True, nodes, edges)
        assert [root[0] for root in roots] == [root[0] for root in expected]
        for root, oracle in zip(roots, expected, strict=True):
            assert same_bits(root[1], oracle[1]) and same_bits(root[2], oracle[2]), case
            assert root[1].stride() == torch.empty_like(case.weight).stride()


def test_instruction_sets_that_fuse_give_the_same_bits():
    for case, dy, _ in random_cases(4, 30, torch.float32):
        results = []
        for name in _core.instruction_sets():
            with instruction_set(name), limited_to(1):
                if compiled.fuses_multiply_add():
                    results.append(run_passes(case, dy))
        if len(results) < 2:
            pytest.skip("this CPU has one such instruction set at most")
        assert all(all(map(same_bits, other, results[0])) for other in results[1:]), case


def test_a_batch_without_examples_has_gradients_of_zero():
    for case, dy, _ in random_cases(5, 15, torch.float32):
        y, dx, dweight, dbias = run_passes(replace(case, x=case.x[:0]), dy[:0])
        assert y.shape == dy[:0].shape and dx.shape == case.x[:0].shape
        assert dweight.shape == case.weight.shape and not dweight.any() and not dbias.any()


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.ones(2, 15, 5, 5)},
        {"x": torch.ones(2, 16, 2, 5)},
        {"x": torch.ones(16, 5, 5)},
        {"x": torch.ones(2, 16, 5, 5, dtype=torch.float64)},
        {"x": torch.ones(2, 16, 5, 5, device="meta")},
        {"bias": torch.ones(7)},
        {"stride": 0},
        {"stride": (1, 1, 1)},
        {"stride": 1.0},
        {"stride": 2, "padding": "same"},
        {"padding": -1},
        {"padding": "full"},
        {"dilation": 0},
        {"groups": 0},
    ],
)
def test_unusual_and_bad_arguments_are_left_to_torch(change):
    usual = {"x": torch.ones(2, 16, 5, 5), "weight": torch.ones(8, 16, 3, 3)}
    assert convolution_for(**usual) is not None
    assert convolution_for(**usual | change) is None
