"""Activations and elementwise losses, each with its gradient."""

import math
from collections.abc import Callable

from rl_training.compiler.ir.arrays import Array
from rl_training.compiler.rules.arithmetic import real, sign
from rl_training.compiler.rules.table import Context, define, rule

_NONE, _MEAN = 0, 1  # PyTorch's reductions of a loss. The third is the sum.
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _sigmoid(x: Array) -> Array:
    return 1 / ((-real(x)).exp() + 1)


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return (x * beta > threshold).where(x, (x * beta).exp().apply("log1p") / beta)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return (x > 0).where(x * scale, (x * input_scale).apply("expm1") * (alpha * scale))


def _elu_backward(
    grad: Array, alpha: float, scale: float, input_scale: float, is_result: bool, x: Array
) -> Array:
    """From the result, which the forward pass has left."""
    result = x if is_result else _elu(x, alpha, scale, input_scale)
    return grad * (result > 0).where(scale, (result + alpha * scale) * input_scale)


def _gelu_gate(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return (((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE).apply("tanh") + 1) * 0.5
    return ((x * math.sqrt(0.5)).apply("erf") + 1) * 0.5


def _gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (x * x * (3 * _GELU_CUBIC) + 1) * (2 * _GELU_SCALE)
    else:
        slope = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (gate + x * slope)


def _mish_backward(grad: Array, x: Array) -> Array:
    gate = _softplus(x).apply("tanh")
    return grad * (gate + x * _sigmoid(x) * (1 - gate * gate))


def _softplus_backward(grad: Array, x: Array, beta: float, threshold: float) -> Array:
    return (x * beta > threshold).where(grad, grad * _sigmoid(x * beta))


define("relu", lambda x: x.apply("max", 0))
define("threshold", lambda x, limit, value: (x <= limit).where(value, x))
define("threshold_backward", lambda grad, x, limit: (x <= limit).where(0, grad))
define("leaky_relu", lambda x, slope: (x > 0).where(x, x * slope))
define("leaky_relu_backward", lambda grad, x, slope, _: (x > 0).where(grad, grad * slope))
define("hardtanh", Array.clamp)
define("hardtanh_backward", lambda grad, x, a, b: ((x <= a) | (x >= b)).where(0, grad))
define("sigmoid", _sigmoid)
define("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
define("tanh_backward", lambda grad, y: grad * (1 - y * y))
define("softplus", _softplus)
define("softplus_backward", _softplus_backward)
define("elu", _elu)
define("elu_backward", _elu_backward)
define("celu", lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))
define("gelu", lambda x, approximate: x * _gelu_gate(x, approximate))
define("gelu_backward", _gelu_backward)
define("silu", lambda x: x * _sigmoid(x))
define("silu_backward", lambda grad, x: grad * _sigmoid(x) * (x * (1 - _sigmoid(x)) + 1))
define("mish", lambda x: x * _softplus(x).apply("tanh"))
define("mish_backward", _mish_backward)
define("log_sigmoid_forward", lambda x: x.apply("min", 0) - (-x.abs()).exp().apply("log1p"))
define("log_sigmoid_backward", lambda grad, x, _: grad * _sigmoid(-x))


def _loss(name: str, value: Callable[..., Array], slope: Callable[..., Array]) -> None:
    """Both functions take the error, and then the loss's own settings."""

    @rule(name)
    def forward(cx: Context, x: Array, target: Array, reduction: int, *settings: float) -> Array:
        losses = value(x - target, *settings)
        if reduction == _NONE:
            return losses
        return (losses.mean if reduction == _MEAN else losses.sum)(*range(losses.ndim))

    @rule(f"{name}_backward")
    def backward(
        cx: Context, grad: Array, x: Array, target: Array, reduction: int, *settings: float
    ) -> Array:
        error = x - target
        return slope(error, *settings) * (grad / error.size if reduction == _MEAN else grad)


def _huber(error: Array, delta: float) -> Array:
    inside = error.abs().apply("min", delta)
    return inside * (error.abs() - inside * 0.5)


_loss("mse_loss", lambda error: error * error, lambda error: error * 2)
_loss("huber_loss", _huber, lambda error, delta: error.clamp(-delta, delta))
_loss(
    "smooth_l1_loss",
    lambda error, beta: _huber(error, beta) * (1 / beta) if beta else error.abs(),
    lambda error, beta: error.clamp(-beta, beta) * (1 / beta) if beta else sign(error),
)
