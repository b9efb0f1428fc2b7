"""The tensor type of a `PerSeed` setting in a user's file, which broadcasts along the seed axis."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from curiobench.algos.runtime import torch_internals
from curiobench.envs.tracing import is_tracing

_ELEMENTWISE_NAMES = """
    add sub subtract rsub mul multiply div divide truediv true_divide floordiv floor_divide mod fmod remainder pow
    float_power lt le gt ge eq ne less less_equal greater greater_equal not_equal isclose and or xor logical_and
    logical_or logical_xor invert logical_not clamp clamp_min clamp_max clip min max minimum maximum fmin fmax where
    lerp addcmul addcdiv copy copysign atan2 hypot logaddexp xlogy masked_fill broadcast_tensors expand_as neg abs
    exp expm1 log log1p log2 log10 sqrt rsqrt square reciprocal sigmoid tanh sin cos sign floor ceil round
    float double long to detach clone contiguous
""".split()  # noqa: SIM905
_ELEMENTWISE_FUNCTIONS = frozenset(
    pattern.format(name)
    for name in _ELEMENTWISE_NAMES
    for pattern in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
)


class PerSeedTensor(Tensor):
    """A `[seeds]` tensor that elementwise operations align with the first axis of their other operands.

    Torch aligns last axes, so `gamma * values` would scale environments instead of seeds whenever their counts are
    equal. An elementwise result of such tensors and scalars alone has this type too.
    """

    plain: Tensor  # the same data. The tracer handles only plain tensors, and follows them by identity.

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "PerSeedTensor":
        wrapper = tensor.as_subclass(cls)
        if not torch.compiler.is_compiling():
            wrapper.plain = tensor
        return wrapper

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with torch_internals.DisableSubclassDispatch():
            if func.__name__ not in _ELEMENTWISE_FUNCTIONS:
                return func(*map(_unwrap, args), **{name: _unwrap(x) for name, x in kwargs.items()})
            operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            others = [x for x in operands if not isinstance(x, cls) and x.dim() > 0]
            result = func(
                *[_align_seed_axis(x, others) for x in args],
                **{name: _align_seed_axis(x, others) for name, x in kwargs.items()},
            )
            is_per_seed = not others and isinstance(result, Tensor) and result.dim() == 1
        return cls.from_tensor(result) if is_per_seed else result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def _unwrap(value: Any) -> Any:
    """Replace each `PerSeedTensor` in `value`, which may be a list or a tuple, with its plain tensor."""
    if type(value) in (list, tuple):
        return type(value)([_unwrap(item) for item in value])
    return getattr(value, "plain", value) if isinstance(value, PerSeedTensor) and is_tracing() else value


def _align_seed_axis(operand: Any, others: Sequence[Tensor]) -> Any:
    """View a `PerSeedTensor` as a plain tensor `[seeds, 1, ...]`, with the highest rank among `others`."""
    if not isinstance(operand, PerSeedTensor):
        return operand
    rank, seed_count = max([1] + [other.dim() for other in others]), operand.shape[0]
    for other in others:
        if other.dim() == rank and seed_count > 1 and other.shape[0] not in (1, seed_count):
            raise ValueError(
                f"a PerSeed setting of {seed_count} seeds was combined with a tensor of shape {list(other.shape)},"
                " whose first axis must be the seed axis"
            )
    # Without a needless view, a copied file traces to the same graph as the built-in one.
    return _unwrap(operand).view(-1, *[1] * (rank - 1)) if rank > 1 else _unwrap(operand)
