"""The few kinds of linear layer into which a model is translated. They compute in float64.

A layer's `shape` is that of its output for one image. The tensors that its methods take and return
have a further first axis, which runs over several images or over the rows of coefficients.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from harness.verification.bounds.coefficients import Coefficients
from harness.verification.bounds.rounding import rounding_error
from harness.verification.graph.spectral_norm import convolution_norm


class Interval(NamedTuple):
    """A lower and an upper bound for each neuron."""

    lower: Tensor
    upper: Tensor

    @property
    def magnitude(self) -> Tensor:
        """The largest absolute value between the bounds."""
        return self.upper.maximum(-self.lower)


@dataclass(eq=False, repr=False)
class Layer:
    """One node of the network's graph. An instance of this base class is the input image."""

    shape: torch.Size
    sources: tuple["Layer", ...]
    """The layers whose outputs are this layer's inputs."""

    def forward(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def interval(self, *inputs: Interval) -> Interval:
        """Bound each neuron in exact arithmetic, as interval bound propagation (IBP) does."""
        raise NotImplementedError

    @cached_property
    def lipschitz_constants(self) -> tuple[float, ...]:
        """For each source, the most that the output moves in ℓ2 if that source moves by 1."""
        return (1.0,) * len(self.sources)

    @property
    def terms(self) -> int:
        """The most products that the model adds up for one neuron."""
        return 0

    def rounding_error(self, *inputs: Interval) -> Tensor | None:
        """Return the most that float32 can move each neuron, or None if the layer is exact."""
        return None

    def float32_interval(self, *inputs: Interval) -> tuple[Interval, Tensor | None]:
        """Return the IBP bounds widened by the rounding error, and that error."""
        interval = self.interval(*inputs)
        error = self.rounding_error(*inputs)
        if error is not None:
            interval = Interval(interval.lower - error, interval.upper + error)
        return interval, error


class LinearLayer(Layer):
    """An affine map W·z + b of the sources z."""

    @property
    def mixes_neurons(self) -> bool:
        """Whether outputs share their inputs, which makes IBP loose in the next layer."""
        return True

    def forward_abs(self, *radii: Tensor) -> Tensor:
        """Return |W|·r, which is how far each neuron can move if the inputs move by r.

        The default serves a layer with no negative weight and no bias.
        """
        return self.forward(*radii)

    def backward(self, A: Coefficients) -> list[Coefficients]:
        """Return A·W, as coefficients on each source."""
        raise NotImplementedError

    def bias_term(self, A: Coefficients) -> Tensor | float:
        """Return A·b."""
        return 0.0

    def interval(self, *inputs: Interval) -> Interval:
        centre = self.forward(*((upper + lower) / 2 for lower, upper in inputs))
        radius = self.forward_abs(*((upper - lower) / 2 for lower, upper in inputs))
        return Interval(centre - radius, centre + radius)


@dataclass(eq=False, repr=False)
class Sum(LinearLayer):
    """The sum of each source times its scale, plus a bias, neuron by neuron.

    No other layer has a bias, so a convolution or a matrix product with one is followed by a `Sum`.
    """

    scales: tuple[Tensor | None, ...]
    """The factor of each source, where None stands for 1."""
    bias: Tensor | None = None
    bias_magnitude: Tensor | float = 0.0
    """The sum of the absolute values of the constants in the bias, which may cancel each other."""

    @cached_property
    def terms(self) -> int:
        # A fused kernel adds a bias or a residual within the sum of the layer before it.
        return len(self.sources) + max(source.terms for source in self.sources)

    @property
    def mixes_neurons(self) -> bool:
        return len(self.sources) > 1

    @cached_property
    def lipschitz_constants(self) -> tuple[float, ...]:
        return tuple(1.0 if scale is None else float(scale.abs().max()) for scale in self.scales)

    def rounding_error(self, *inputs: Interval) -> Tensor:
        magnitude = self.forward_abs(*(interval.magnitude for interval in inputs))
        return rounding_error(magnitude + self.bias_magnitude, self.terms)

    def forward(self, *inputs: Tensor) -> Tensor:
        total = _weighted_sum(inputs, self.scales)
        return total if self.bias is None else total + self.bias

    def forward_abs(self, *radii: Tensor) -> Tensor:
        return _weighted_sum(radii, tuple(None if s is None else s.abs() for s in self.scales))

    def backward(self, A: Coefficients) -> list[Coefficients]:
        return [A if scale is None else A.times(scale) for scale in self.scales]

    def bias_term(self, A: Coefficients) -> Tensor | float:
        return 0.0 if self.bias is None else A.dot(self.bias)


class Maximum(LinearLayer):
    """max(a, b) = a + relu(b − a). The sources are a, relu(b − a) and b, which only IBP reads."""

    @cached_property
    def lipschitz_constants(self) -> tuple[float, ...]:
        return 1.0, 0.0, 1.0

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] + inputs[1]

    def interval(self, *inputs: Interval) -> Interval:
        a, _, b = inputs
        return Interval(a.lower.maximum(b.lower), a.upper.maximum(b.upper))

    def backward(self, A: Coefficients) -> list[Coefficients]:
        return [A, A]


class Reshape(LinearLayer):
    @property
    def terms(self) -> int:
        return self.sources[0].terms

    @property
    def mixes_neurons(self) -> bool:
        return False

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(-1, *self.shape)

    def backward(self, A: Coefficients) -> list[Coefficients]:
        shape = self.sources[0].shape
        return [Coefficients(A.to_dense().values.reshape(-1, *shape), shape)]


@dataclass(eq=False, repr=False)
class Gather(LinearLayer):
    """A layer in which each neuron is a copy of one neuron of the source, or is zero."""

    indices: Tensor
    """Each neuron's flat index in the source, counted from 1. The index 0 stands for a zero."""

    @cached_property
    def lipschitz_constants(self) -> tuple[float, ...]:
        return (float(self.indices.bincount(minlength=2)[1:].max()) ** 0.5,)

    def forward(self, *inputs: Tensor) -> Tensor:
        padded = nn.functional.pad(inputs[0].flatten(1), (1, 0))
        return padded[:, self.indices].view(-1, *self.shape)

    def backward(self, A: Coefficients) -> list[Coefficients]:
        shape = self.sources[0].shape
        values = A.to_dense().values.flatten(1)
        sums = values.new_zeros(len(values), shape.numel() + 1).index_add(1, self.indices, values)
        return [Coefficients(sums[:, 1:].reshape(-1, *shape), shape)]


@dataclass(eq=False, repr=False)
class MatMul(LinearLayer):
    """A matrix applied along one axis: a dense layer, a sum, or one axis of a pooling or resize."""

    matrix: Tensor
    """The weights, as outputs × inputs."""
    axis: int
    """The axis, as a negative index."""
    operator_terms: int
    """The `terms` of the whole operator, which may span several axes. A mere selection has 0."""

    @property
    def terms(self) -> int:
        return self.operator_terms

    @cached_property
    def lipschitz_constants(self) -> tuple[float, ...]:
        return (float(torch.linalg.matrix_norm(self.matrix, 2)),)

    def rounding_error(self, *inputs: Interval) -> Tensor | None:
        if not self.terms:
            return None
        magnitude = inputs[0].magnitude
        # Adding a zero is exact, and most neurons after a ReLU are zero.
        nonzero = (magnitude != 0).flatten(1).sum(1).view(-1, *[1] * len(self.shape))
        terms = nonzero.clamp(max=self.terms).to(magnitude)
        return rounding_error(self.forward_abs(magnitude), terms)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._multiply(inputs[0], self.matrix.T)

    def forward_abs(self, *radii: Tensor) -> Tensor:
        return self._multiply(radii[0], self.matrix.T.abs())

    def backward(self, A: Coefficients) -> list[Coefficients]:
        shape = self.sources[0].shape
        if A.corners is None or self.axis < -2:
            return [Coefficients(self._multiply(A.to_dense().values, self.matrix), shape)]
        # Each window meets only a band of the matrix. The bands are rows × window × inputs. A
        # window's values are zero wherever the clamp acts.
        outputs, inputs = self.matrix.shape
        offsets = torch.arange(A.values.shape[self.axis], device=self.matrix.device)
        bands = self.matrix[(A.corners[:, self.axis, None] + offsets).clamp(0, outputs - 1)]
        # The new windows have one size, which spans the inputs that any band uses.
        is_used = bands.ne(0).any(1).int()
        first, end = is_used.argmax(1), inputs - is_used.flip(1).argmax(1)
        size = int((end - first).max())
        first = first.clamp(max=inputs - size)
        columns = first[:, None, None] + torch.arange(size, device=first.device)
        bands = bands.gather(2, columns.expand(-1, len(offsets), -1))
        pattern = "rnchw,rwi->rnchi" if self.axis == -1 else "rnchw,rhi->rnciw"
        corners = A.corners.clone()
        corners[:, self.axis] = first
        return [Coefficients(torch.einsum(pattern, A.values, bands), shape, corners).trim_windows()]

    def _multiply(self, values: Tensor, matrix: Tensor) -> Tensor:
        return (values.movedim(self.axis, -1) @ matrix).movedim(-1, self.axis)


class Interpolation(MatMul):
    """One axis of a resize, whose weights the model computes from positions in float32."""

    def rounding_error(self, *inputs: Interval) -> Tensor:
        magnitude, side = inputs[0].magnitude, self.matrix.shape[1]
        # Three roundings move a position by at most 3·side times the unit roundoff, and its
        # weights by 4 times that.
        weight_error = rounding_error(magnitude.amax(self.axis, keepdim=True), 3 * 4 * side)
        return rounding_error(self.forward_abs(magnitude), self.terms) + weight_error


@dataclass(eq=False, repr=False)
class Convolution(LinearLayer):
    """A two-dimensional convolution without a bias."""

    weight: Tensor
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def terms(self) -> int:
        return self.weight[0].numel()

    @cached_property
    def lipschitz_constants(self) -> tuple[float, ...]:
        geometry = self.stride, self.dilation, self.groups
        return (convolution_norm(self.weight, *geometry, outputs=self.shape[-2:]),)

    def rounding_error(self, *inputs: Interval) -> Tensor:
        return rounding_error(self.forward_abs(inputs[0].magnitude), self.terms)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._convolve(inputs[0], self.weight)

    def forward_abs(self, *radii: Tensor) -> Tensor:
        return self._convolve(radii[0], self.weight.abs())

    def backward(self, A: Coefficients) -> list[Coefficients]:
        """Return A·W, which is the transposed convolution of each row."""
        shape = self.sources[0].shape
        if A.corners is not None:
            stride, padding = map(A.corners.new_tensor, (self.stride, self.padding))
            windows = self._transpose_windows(A.values[:, 0])[:, None]
            return [Coefficients(windows, shape, A.corners * stride - padding).trim_windows()]
        maps = A.values.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        values = nn.functional.conv_transpose2d(
            maps, self.weight, stride=self.stride, groups=self.groups, dilation=self.dilation
        )
        # Cut off the padding, and add zeros for any last inputs that the stride has skipped.
        top, left = self.padding
        bottom, right = shape[2] + top - values.shape[-2], shape[3] + left - values.shape[-1]
        values = nn.functional.pad(values, (-left, right, -top, bottom))
        return [Coefficients(values.unflatten(0, A.values.shape[:2]), shape)]

    def _transpose_windows(self, windows: Tensor) -> Tensor:
        """Compute the transposed convolution as one product. torch would loop over the windows."""
        grouped = windows.movedim(1, -1).unflatten(-1, (self.groups, -1))
        weight = self.weight.unflatten(0, (self.groups, -1))
        products = torch.einsum("rhwgo,goikl->rhwklgi", grouped, weight)
        axes = zip(windows.shape[2:], weight.shape[3:], self.stride, self.dilation, strict=True)
        down, across = (
            torch.arange(side, device="cpu")[:, None] * stride
            + torch.arange(kernel, device="cpu") * dilation
            for side, kernel, stride, dilation in axes
        )
        height, width = int(down.max()) + 1, int(across.max()) + 1
        positions = (down[:, None, :, None] * width + across[None, :, None, :]).to(windows.device)
        products = products.reshape(len(windows), positions.numel(), -1)
        sums = products.new_zeros(len(windows), height * width, products.shape[2])
        sums.index_add_(1, positions.flatten(), products)
        return sums.view(len(windows), height, width, -1).movedim(-1, 1)

    def _convolve(self, maps: Tensor, weight: Tensor) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.groups)
        output = nn.functional.conv2d(maps.flatten(0, 1), weight, None, *options)
        return output.view(-1, *self.shape)


def _weighted_sum(parts: tuple[Tensor, ...], scales: tuple[Tensor | None, ...]) -> Tensor:
    first, *rest = (x if s is None else x * s for x, s in zip(parts, scales, strict=True))
    return sum(rest, first)
