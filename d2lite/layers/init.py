"""Initial weights. Each function zeroes the bias and returns the layer."""

from typing import Any, TypeVar

from torch import nn

Layer = TypeVar("Layer", bound=nn.Module)


def _with_zero_bias(layer: Any) -> Any:
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def msra(layer: Layer) -> Layer:
    nn.init.kaiming_normal_(layer.get_parameter("weight"), mode="fan_out", nonlinearity="relu")
    return _with_zero_bias(layer)


def xavier(layer: Layer) -> Layer:
    """Caffe2's variant: uniform, scaled by the fan-in alone."""
    nn.init.kaiming_uniform_(layer.get_parameter("weight"), a=1)
    return _with_zero_bias(layer)


def normal(layer: Layer, std: float) -> Layer:
    nn.init.normal_(layer.get_parameter("weight"), std=std)
    return _with_zero_bias(layer)
