"""Checks that a plugin's attack keeps its contract, and affects results only by proposing."""

import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from harness.core.attack import Attack, AttackTask, Proposal
from harness.core.errors import AttackError, InputError, ModelError, describe, is_full_disk
from harness.core.inference.frozen_model import FrozenModel
from harness.core.inference.torch_errors import out_of_memory
from harness.core.threat import Threat

# These allowances are our choice. They let a radius that is close to the budget go either way,
# and still catch radii that are given in the wrong units.
_RADIUS_ROUNDING = 1e-3
_SHARE_OF_TIES = 0.05


def is_plugin(value: object) -> bool:
    return not type(value).__module__.startswith("harness.")


def guarded_sweep(
    attack: Attack, task: AttackTask[Threat], budgets: Sequence[float]
) -> Iterator[Proposal]:
    """Run the attack, and fail it and undo the change if it modifies the shared model."""
    snapshots = [_Snapshot(t.model.adapter) for t in (task, task.surrogate) if t]
    try:
        for proposal in attack.sweep(task, budgets):
            if any(snapshot.model_has_changed() for snapshot in snapshots):
                raise AttackError(
                    "the model's weights or its mode changed during the attack. Change a "
                    "copy.deepcopy of the model, and not the model itself."
                )
            yield proposal
    except Exception as error:
        if advice := f"{_place_of_bug(error, attack)} {_hint(error, task)}".strip():
            raise AttackError(f"{describe(error).rstrip('.')}. {advice}") from error
        raise
    finally:
        for snapshot in snapshots:
            if snapshot.model_has_changed():
                snapshot.restore()


def require_true_radii(radius: Tensor, eps: float, size: Tensor, is_broken: Tensor) -> None:
    """Check the radii, which are the attack's own claim, against the verdicts at one budget."""
    radius = torch.as_tensor(radius).to(size)
    too_small = (radius < eps * (1 - _RADIUS_ROUNDING)) & ~is_broken
    too_large = (radius > eps * (1 + _RADIUS_ROUNDING)) & is_broken & (size > 0)
    count = int((too_small | too_large).sum())
    if count > 1 + _SHARE_OF_TIES * len(radius):
        raise AttackError(
            f"Proposal.radius contradicts the verdict on {count} of {len(radius)} images at ε = "
            f"{eps:.4g}. Give it in the units of ε, and propose a misclassified image wherever it "
            "is within the budget."
        )


class _Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self._weights = [(weight, weight.detach().clone()) for weight in model.parameters()]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
        self._modes = [(module, module.training) for module in model.modules()]

    def model_has_changed(self) -> bool:
        """Compare weights and modes, but not buffers, which some models update in every pass."""
        same_modes = all(module.training == mode for module, mode in self._modes)
        return not (same_modes and all(_equal(*pair) for pair in self._weights))

    def restore(self) -> None:
        for tensor, original in [*self._weights, *self._buffers]:
            tensor.data = original
        for module, mode in self._modes:
            module.training = mode


def _equal(one: Tensor, other: Tensor) -> bool:
    is_alike = (one.dtype, one.shape, one.device) == (other.dtype, other.shape, other.device)
    return is_alike and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def _place_of_bug(error: Exception, attack: Attack) -> str:
    """Return a sentence that names the attack's failing line, or "" if it may not be at fault."""
    # The engine acts on these errors, as by trying again, so they must keep their types.
    is_ours = any(isinstance(e, InputError | ModelError) for e in (error, error.__cause__))
    if is_ours or out_of_memory(error) or is_full_disk(error):
        return ""
    innermost_lines = {
        frame.f_globals.get("__name__"): f"line {line} of {Path(frame.f_code.co_filename).name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    }
    place = innermost_lines.get(type(attack).__module__)
    return f"See {place}." if place and FrozenModel.__module__ not in innermost_lines else ""


def _hint(error: Exception, task: AttackTask[Threat]) -> str:
    """Return the fix for a common mistake in a first attack, or an empty string."""
    if "does not require grad" in str(error):
        return "Differentiate through task.model.module: task.model.logits keeps no graph."
    if "'NoneType' object has no attribute" in str(error) and task.surrogate is None:
        return "task.surrogate is None unless the attack's traits have 'surrogate' in needs."
    if isinstance(error, KeyError) and not task.limits:
        return "task.limits is empty unless the attack's traits have 'signals' in needs."
    return ""
