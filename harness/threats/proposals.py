"""Checking a proposal that holds parameters, and not images."""

from torch import Tensor

from harness import ModelError


def require_shape(proposal: Tensor, shape: tuple[int, ...], holding: str) -> Tensor:
    if proposal.shape != shape:
        raise ModelError(
            f"under this threat the attack must return {holding} for each image: the shape "
            f"{shape}, not {tuple(proposal.shape)}."
        )
    return proposal
