"""The layers and the loss of a capsule network.

Equation numbers refer to Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017),
https://arxiv.org/abs/1710.09829.
"""

import math

import torch
from torch import Tensor, nn
from torch.backends import mkldnn

from harness.models.capsules.fourier_convolution import fourier_convolution

CACHE_FLOATS = 2**20
"""The most values that one product of the routing holds on a CPU. We chose 4 MiB in float32, so
that the product can stay in the processor's cache. A smaller value means more Python calls."""

_TINY = 1e-12
"""We add this under each square root, so that the gradient is finite at the zero vector."""


def lengths(capsules: Tensor) -> Tensor:
    """Return ‖v‖ for each capsule, which is the probability that its entity is present."""
    return (capsules.square().sum(-1) + _TINY).sqrt()


def squash(vectors: Tensor, dim: int = -1) -> Tensor:
    """Return v = ‖s‖² / (1 + ‖s‖²) · s / ‖s‖ (equation 1)."""
    squared = vectors.square().sum(dim, keepdim=True)
    return vectors * ((squared + _TINY).sqrt() / (1 + squared))


def margin_loss(class_lengths: Tensor, labels: Tensor) -> Tensor:
    """Return each image's margin loss (equation 4), with m⁺ = 0.9, m⁻ = 0.1 and λ = 0.5.

    L = Σₖ Tₖ max(0, m⁺ − ‖vₖ‖)² + λ (1 − Tₖ) max(0, ‖vₖ‖ − m⁻)², where Tₖ is 1 for the label.
    """
    present = nn.functional.one_hot(labels, class_lengths.shape[1]).bool()
    too_short = (0.9 - class_lengths).relu().square()
    too_long = (class_lengths - 0.1).relu().square()
    return torch.where(present, too_short, 0.5 * too_long).sum(1)


class PrimaryCapsules(nn.Module):
    """The first capsule layer is a convolution of stride 2 whose channels are cut into capsules.

    Args:
        channels: The number of input channels.
        kinds: The number of capsules at each position of the output.
        size: The dimension of a capsule.
        kernel: The side of the convolution's kernel.
    """

    def __init__(self, channels: int, kinds: int, size: int, kernel: int) -> None:
        super().__init__()
        self.size = size
        self.convolution = nn.Conv2d(channels, kinds * size, kernel, stride=2)

    def forward(self, maps: Tensor) -> Tensor:
        # All three branches compute the same convolution, with the channels last.
        layer = self.convolution
        weight = layer.weight.permute(0, 2, 3, 1)
        maps = maps.permute(0, 2, 3, 1)
        if maps.shape[1:3] == layer.kernel_size:
            # With one position the convolution is a matrix product, which trains much faster.
            outputs = nn.functional.linear(maps.flatten(1), weight.flatten(1), layer.bias)
        elif maps.is_cpu and self.training:
            # Only training uses the Fourier form. Its rounding errors would give a sign to
            # gradients that are exactly 0, and attacks follow that sign.
            assert layer.bias is not None
            outputs = fourier_convolution(maps, weight) + layer.bias
        else:
            outputs = layer(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return squash(outputs.to(layer.weight.dtype).reshape(len(maps), -1, self.size))


class RoutedCapsules(nn.Module):
    """Routing by agreement (procedure 1) maps N×I×D capsules u to N×J×K capsules v.

    The votes are û_ij = W_ij u_i, and the routing logits b start at 0. Each iteration computes

        c_i = softmax_j(b_i)       the coupling coefficients (equation 3)
        s_j = Σ_i c_ij û_ij        (equation 2)
        v_j = squash(s_j)          (equation 1)
        b_ij += v_j · û_ij

    The N×I×J×K votes are stored only if they are smaller than their inputs, which means K < D.
    Otherwise they would dominate the time and memory.

    Args:
        inputs: The number of input capsules, I.
        input_size: Their dimension, D.
        outputs: The number of output capsules, J.
        output_size: Their dimension, K.
        iterations: The number of routing iterations, which the paper calls r.
    """

    def __init__(
        self, inputs: int, input_size: int, outputs: int, output_size: int, iterations: int
    ) -> None:
        super().__init__()
        if iterations < 1:
            raise ValueError("routing needs at least one iteration")
        self.iterations = iterations
        std = 2 * (inputs * input_size) ** -0.5  # This initial scale is our choice.
        self.weight = nn.Parameter(std * torch.randn(outputs, output_size, input_size, inputs))

    def forward(self, capsules: Tensor) -> Tensor:
        _, output_size, input_size, _ = self.weight.shape
        route = self._with_votes if output_size < input_size else self._without_votes
        v = route(capsules)
        # Flattening makes the backward pass copy its gradient to this layout, with the batch last.
        return v.flatten().view_as(v).permute(2, 0, 1).contiguous()

    def _with_votes(self, capsules: Tensor) -> Tensor:
        """Return v as J×K×N. With the batch last, element-wise products read contiguous memory."""
        weight = self.weight.permute(3, 0, 1, 2).flatten(1, 2).contiguous()  # I×(J·K)×D
        products = (weight @ capsules.permute(1, 2, 0)).to(self.weight.dtype)
        votes = torch.unflatten(products, 1, self.weight.shape[:2])  # I×J×K×N
        v_sum = v = squash(votes.sum(0) / len(self.weight), dim=1)
        for _ in range(self.iterations - 1):
            c = (votes * v_sum).sum(2, keepdim=True).softmax(1)  # I×J×1×N
            v = squash((c * votes).sum(0), dim=1)
            v_sum = v_sum + v
        return v

    def _without_votes(self, capsules: Tensor) -> Tensor:
        """Return v as J×K×N, from s_j = Σ_i W_ij (c_ij u_i) and b_ij = (W_ijᵀ Σ v_j) · u_i.

        The last sum runs over the earlier iterations.
        """
        # Under autocast the products run in low precision, but squash keeps the weights' type.
        squash_dtype = product_dtype = self.weight.dtype
        device = capsules.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            product_dtype = torch.get_autocast_dtype(device)
        # With the batch last, every element-wise product runs over contiguous memory.
        u = capsules.permute(2, 1, 0).to(product_dtype).contiguous()  # D×I×N
        weight = self.weight.flatten(2).to(product_dtype)  # J×K×(D·I)

        # In the first iteration every coupling is 1/J, so s is one matrix product.
        s = (weight @ u.flatten(0, 1)).to(squash_dtype) / len(weight)
        v = squash(s, dim=1)  # J×K×N

        # Later iterations take the output capsules in groups, to bound the J×D×I×N products.
        group = max(1, CACHE_FLOATS // u.numel()) if u.is_cpu else len(weight)
        weights = weight.split(group)
        u = u[None]  # The added axis spares the backward pass a slow sum when `group` is 1.
        v_sum = torch.zeros_like(v)
        for _ in range(self.iterations - 1):
            v_sum = v_sum + v
            b = [
                ((w_j.mT @ v_j).unflatten(1, u.shape[1:3]) * u).sum(1)
                for v_j, w_j in zip(v_sum.to(product_dtype).split(group), weights, strict=True)
            ]
            c = torch.cat(b).softmax(0)  # J×I×N
            s_groups = [
                w_j @ (c_j.unsqueeze(1) * u).flatten(1, 2)
                for c_j, w_j in zip(c.split(group), weights, strict=True)
            ]
            v = squash(torch.cat(s_groups).to(squash_dtype), dim=1)
        return v


class WideLinear(nn.Linear):
    """A linear layer whose frozen float32 product on a CPU goes through oneDNN.

    torch's default is MKL, which we measured at half of oneDNN's speed on an AMD processor.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        is_float32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        has_onednn = inputs.is_cpu and mkldnn.is_available() and mkldnn.enabled
        if is_float32 and has_onednn and not self.weight.requires_grad:
            return super().forward(inputs.to_mkldnn()).to_dense()
        return super().forward(inputs)


class Decoder(nn.Module):
    """The decoder reconstructs an image of the given `shape` from one class capsule (section 4.1).

    It has no final sigmoid, as in Killian et al. (2019), because it outputs the normalised image.
    """

    def __init__(self, classes: int, capsule_size: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(classes * capsule_size, 512),
            nn.ReLU(inplace=True),
            WideLinear(512, 1024),
            nn.ReLU(inplace=True),
            WideLinear(1024, math.prod(shape)),
            nn.Unflatten(1, shape),
        )

    def forward(self, capsules: Tensor, classes: Tensor) -> Tensor:
        """Decode each image from the capsule of its class in `classes`, with the others zeroed."""
        mask = nn.functional.one_hot(classes, capsules.shape[1]).unsqueeze(2)
        images: Tensor = self.layers((capsules * mask).flatten(1))
        return images.to(capsules.dtype)
