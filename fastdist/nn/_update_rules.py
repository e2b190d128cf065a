"""The update rules. They match PyTorch's."""

import math
from collections.abc import Iterable
from typing import Any

from fastdist._backend import OptimizerStep
from fastdist._core import power
from fastdist._strategy.variable import Variable
from fastdist._util.arguments import flag, fraction, real, settable
from fastdist.nn._optimizer import Optimizer


class SGD(Optimizer):
    """Gradient descent, with optional momentum.

    Parameters
    ----------
    parameters : list of Variables
    learning_rate, momentum : float
    nesterov : bool
    weight_decay : float
        Adds ``weight_decay * parameter`` to the gradient.
    max_grad_norm : float, optional
        Scales the summed gradient down to this norm, taken over all the parameters.

    Examples
    --------
    >>> w = fd.Variable([1.0])
    >>> nn.SGD([w], 0.25).apply_gradients([[2.0]])
    >>> w.numpy()
    array([0.5])
    """

    nesterov = settable("nesterov", flag, "Whether the momentum is Nesterov's.")
    _settings = (*Optimizer._settings, "momentum", "nesterov")

    def __init__(
        self,
        parameters: Iterable[Variable],
        learning_rate: float,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
    ) -> None:
        self._momentum, self._nesterov = real("momentum", momentum, 1), flag("nesterov", nesterov)
        if nesterov and not momentum:
            raise ValueError("nesterov is True, but momentum is 0. Pass a momentum, such as 0.9.")
        slots = {"momentum": 0} if momentum else {}
        super().__init__(parameters, learning_rate, weight_decay, max_grad_norm, slots)

    @property
    def momentum(self) -> float:
        """The momentum. It can be changed later only if it was not 0, and not to 0."""
        return self._momentum

    @momentum.setter
    def momentum(self, value: float) -> None:
        momentum = fraction("momentum", value)
        if hasattr(self, "_slot_names") and bool(momentum) != bool(self._slot_names):
            raise ValueError(
                f"momentum is {momentum}, but this optimizer was made with {self._momentum}, and 0 decides "
                "whether it has slots. Create another optimizer."
            )
        self._momentum = momentum

    def _rule(self, step: int) -> OptimizerStep:
        return OptimizerStep(
            "sgd",
            self.learning_rate,
            weight_decay=self._weight_decay,
            momentum=self._momentum,
            nesterov=self._nesterov,
        )


def _checked_betas(name: str, betas: Any) -> tuple[float, float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2 or 1 in betas:
        raise ValueError(f"{name} is {betas!r}, but must be two numbers under 1, such as (0.9, 0.999).")
    return fraction(f"{name}[0]", betas[0]), fraction(f"{name}[1]", betas[1])


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015).

    Parameters
    ----------
    parameters, learning_rate, weight_decay, max_grad_norm
        As for `SGD`.
    betas : (float, float)
        The decays of the first and second moments, each under 1.
    epsilon : float

    Examples
    --------
    >>> w = fd.Variable([1.0])
    >>> nn.Adam([w], 0.25).apply_gradients([[100.0]])
    >>> w.numpy()
    array([0.75])
    """

    betas = settable("betas", _checked_betas, "The decays of the first and second moments.")
    epsilon = settable("epsilon", real, "What is added to the denominator.")
    _settings = (*Optimizer._settings, "betas", "epsilon")

    def __init__(
        self,
        parameters: Iterable[Variable],
        learning_rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
    ) -> None:
        self._betas = _checked_betas("betas", betas)
        self._epsilon = real("epsilon", epsilon)
        slots = {"first_moment": 0, "second_moment": 0}
        super().__init__(parameters, learning_rate, weight_decay, max_grad_norm, slots)

    def _rule(self, step: int) -> OptimizerStep:
        first, second = self._betas
        return OptimizerStep(
            "adam",
            self.learning_rate / (1 - power(first, step)),
            weight_decay=self._weight_decay,
            epsilon=self._epsilon,
            first_rate=1 - first,
            second_rate=1 - second,
            second_correction=1 / math.sqrt(1 - power(second, step)),
        )


class AdamW(Adam):
    """`Adam` whose weight decay shrinks the parameter itself, by ``learning_rate * weight_decay`` a step.

    Examples
    --------
    >>> w = fd.Variable([1.0])
    >>> nn.AdamW([w], 0.5, weight_decay=0.1).apply_gradients([[0.0]])
    >>> w.numpy()
    array([0.95])
    """

    def __init__(
        self,
        parameters: Iterable[Variable],
        learning_rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            parameters,
            learning_rate,
            betas=betas,
            epsilon=epsilon,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
        )

    def _rule(self, step: int) -> OptimizerStep:
        rule = super()._rule(step)
        rule.weight_decay = 0.0
        rule.shrink = 1 - self.learning_rate * self._weight_decay
        return rule


class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011).

    Parameters
    ----------
    parameters, learning_rate, weight_decay, max_grad_norm
        As for `SGD`.
    epsilon : float
    initial_accumulator_value : float
        Where the sum of squared gradients starts.

    Examples
    --------
    >>> w = fd.Variable([1.0])
    >>> nn.Adagrad([w], 0.5, initial_accumulator_value=16).apply_gradients([[3.0]])
    >>> w.numpy()
    array([0.7])
    """

    epsilon = settable("epsilon", real, "What is added to the denominator.")
    _settings = (*Optimizer._settings, "epsilon")

    def __init__(
        self,
        parameters: Iterable[Variable],
        learning_rate: float = 1e-2,
        *,
        epsilon: float = 1e-10,
        initial_accumulator_value: float = 0.0,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
    ) -> None:
        self._epsilon = real("epsilon", epsilon)
        slots = {"accumulator": real("initial_accumulator_value", initial_accumulator_value)}
        super().__init__(parameters, learning_rate, weight_decay, max_grad_norm, slots)

    def _rule(self, step: int) -> OptimizerStep:
        return OptimizerStep(
            "adagrad", self.learning_rate, weight_decay=self._weight_decay, epsilon=self._epsilon
        )
