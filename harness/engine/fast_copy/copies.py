"""Making a model's fast copies when they are first needed, and dropping those that disagree."""

import warnings
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from harness.core.adapter import ModelAdapter
from harness.core.errors import ModelError, OutOfTime
from harness.core.inference.frozen_model import FrozenModel
from harness.core.inference.pass_counts import Tally
from harness.core.inference.repeatability import differing_rows, rounding_tolerance
from harness.engine.fast_copy.kernels import FastKernels
from harness.engine.fast_copy.tracing import TRACED_PASSES, Layer, trace_layers
from harness.loading.adapters.copying import private_copy
from harness.training.loop import has_bfloat16

# These limits are our choice. They only spare a run the time that a poor copy would waste, because
# `search.py` also checks the copy on every image that it attacks.
_LOGIT_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}
"""How far a copy's logits may be from the model's, as a share of the largest logit."""
_LEAST_COSINE = {torch.float32: 0.999, torch.bfloat16: 0.9}
"""The lowest median cosine between a copy's gradients and the model's."""
FEWEST_MULTIPLICATIONS = {torch.float32: 2e5, torch.bfloat16: 5e6}
"""A model with fewer multiplications for an image gains less from a copy than those checks cost."""
_COMPARED_PASSES = {4**power for power in range(1, 10)}
"""In these passes of a search, a float32 copy is compared with the model. They lie ever further
apart, so that a long search hardly pays for them."""


@dataclass
class CopiedModel(FrozenModel):
    """A model whose logits and their gradients come from a fast copy. Its signals do not."""

    kernels: FastKernels = field(kw_only=True)
    _passes: int = 0

    def _logits(self, batch: Tensor) -> Tensor:
        logits = self.task.read(self._call(self.kernels, batch), batch, self)
        self._passes += 1
        if self.kernels.is_bfloat16:
            self.tally.in_bfloat16 += len(batch)
        elif self._passes in _COMPARED_PASSES:
            with torch.no_grad():
                if differing_rows(super()._logits(batch), logits, rounding_tolerance(self)).any():
                    raise ModelError("its float32 copy disagrees with it.")
        return logits

    def _gradient(self, values: Tensor, batch: Tensor, keep_graph: bool = False) -> Tensor:
        # An attack's arithmetic is slow on a gradient that is laid out otherwise than the images.
        return super()._gradient(values, batch, keep_graph).contiguous()


@dataclass
class FastCopies:
    """The copies of one model, in float32 and in bfloat16."""

    model: FrozenModel
    images: Tensor
    """The probe's images, on which a copy must agree with the model."""
    labels: Tensor
    _kernels: dict[torch.dtype, FastKernels | None] = field(default_factory=dict)

    def get(self, dtype: torch.dtype, device: torch.device) -> CopiedModel | None:
        """Return the copy in this precision, or None if it is not worth making or disagrees."""
        if dtype not in self._kernels:
            self.images, self.labels = self.images.to(device), self.labels.to(device)
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._kernels[dtype] = self._checked_kernels(dtype)
            except OutOfTime:
                raise
            except Exception:  # A user's code can fail in any way, and the run needs no copy.
                self.drop(dtype)
        kernels = self._kernels[dtype]
        return _with_kernels(self.model, kernels) if kernels else None

    def drop(self, dtype: torch.dtype) -> None:
        self._kernels[dtype] = None

    @cached_property
    def _traced(self) -> tuple[nn.Module, list[Layer]]:
        # A model may cache what it computes, so the judge's model never runs with other kernels.
        adapter, module = self.model.adapter, private_copy(self.model.adapter)
        for weight, original in zip(module.parameters(), adapter.parameters(), strict=True):
            weight.data = original.data  # The weights are only read, so they can share memory.
        for part in module.modules():
            if isinstance(part, ModelAdapter):
                part._serve_as_copy()
        few = self.model._padded(self.images[: min(2, self.model.batch_size)])
        self.model.tally.forward += TRACED_PASSES * len(few)
        return module, trace_layers(module, few.expand(-1, self.model.channels or -1, -1, -1))

    def _checked_kernels(self, dtype: torch.dtype) -> FastKernels | None:
        module, layers = self._traced
        work = sum(layer.multiplications for layer in layers)
        if work < FEWEST_MULTIPLICATIONS[dtype]:
            return None
        if dtype == torch.bfloat16 and not has_bfloat16(self.images.device):
            return None
        kernels = FastKernels(module, layers, dtype)
        # These passes count towards the cost, but their gradients say nothing about the attack.
        model = replace(self.model, tally=Tally())
        (logits, _, gradient), (copied_logits, _, copied_gradient) = (
            one.differentiate(self.images, model.task.loss, self.labels)
            for one in (model, _with_kernels(model, kernels))
        )
        self.model.tally.forward += model.tally.forward
        self.model.tally.backward += model.tally.backward
        cosines = torch.cosine_similarity(
            gradient.flatten(1), copied_gradient.flatten(1), eps=1e-30
        )
        differs = differing_rows(logits, copied_logits, _LOGIT_TOLERANCE[dtype]).any()
        return kernels if cosines.median() >= _LEAST_COSINE[dtype] and not differs else None


def _with_kernels(model: FrozenModel, kernels: FastKernels) -> CopiedModel:
    shared = {member.name: getattr(model, member.name) for member in fields(FrozenModel)}
    return CopiedModel(**shared, kernels=kernels)
