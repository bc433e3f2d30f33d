"""The model adapter of an ONNX file."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from harness import DatasetInfo, InputError, ModelAdapter, ModelError, ModelTraits
from harness.models.declarations import Declaration, fixed_framing, parse_declaration
from harness.models.onnx.conversion import Conversion
from harness.models.onnx.conversion_check import check_conversion, trial_inputs
from harness.models.onnx.dequantising import is_quantised
from harness.models.onnx.failing_operator import find_failing_operator
from harness.models.onnx.final_activation import FinalActivation, tail_candidates, try_candidate
from harness.models.onnx.graph import Proto, add_outputs, format_shape, low_precision
from harness.models.onnx.layout import find_layout, normalises_inside
from harness.models.onnx.outputs import (
    Outputs,
    find_outputs,
    one_hot,
    remove_zipmaps,
    sklearn_classes,
    sorted_outputs,
)
from harness.models.onnx.own_outputs import WANTS_OWN_OUTPUTS
from harness.models.onnx.runtime import Runtime
from harness.models.onnx.tracing import TracedConversion
from harness.toolkit import describe


class OnnxModel(ModelAdapter):
    """A pass without gradients uses ONNX Runtime alone, and only such passes judge an attack.

    If an output ends in a softmax, a sigmoid or the like, the adapter returns the logits before
    that activation, adjusted so that the file's own prediction has the highest score.

    In this package, `inputs` are images in the layout and size that the file takes.
    """

    def __init__(self, dataset: DatasetInfo, model: Proto) -> None:
        super().__init__(dataset)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        parse_declaration(metadata).require_task("it", dataset)
        if normalises_inside(model.graph):  # A mean in the metadata may only describe that step.
            metadata = {key: v for key, v in metadata.items() if not key.lower().endswith("mean")}
        self._low_precision = low_precision(model)
        graph_classes = sklearn_classes(model.graph)
        remove_zipmaps(model.graph)
        self.layout = find_layout(model, dataset)
        # A quantised file gets one image at a time. Dynamic quantisation takes its scale from the
        # batch, and otherwise the batch size changes float rounding, which may change an integer.
        self.runtime = Runtime(model, self.layout, singly=is_quantised(model))
        # This hash takes the place of the weights, so that changed external data changes the key.
        identity = hashlib.sha256(self.runtime.content).digest()
        self.register_buffer("identity", torch.tensor(list(identity), dtype=torch.uint8))
        self.classes = graph_classes or _numbered(max(dataset.classes, 2))
        if self.classes != _numbered(len(self.classes)):
            self.class_names = graph_classes
        if (size := self.layout.size_for(dataset.shape)) == self.layout.size:
            self.framing = fixed_framing(size)

        inputs = trial_inputs(self.layout, dataset)
        self.outputs = self._find_outputs(inputs, sorted_outputs(model.graph))
        if graph_classes and not self._labels_follow_scores(inputs):
            self.outputs = replace(self.outputs, scores=())
        self._declare(parse_declaration(metadata, takes_bytes=self.layout.dtype == torch.uint8))
        if not graph_classes and len(self.class_names or ()) > len(self.classes):
            self.classes = _numbered(len(self.class_names or ()))
        self.final_activations = self._find_final_activations(model, inputs)

        self.conversion: Conversion | None = None
        self._traced: TracedConversion | None = None
        self._is_copy = False
        traits = self._convert(model, inputs) if self.outputs.scores else self._use_labels(inputs)
        notes = (*traits.notes, *self._notes())
        self.model_traits = replace(
            traits, preprocessing=self.layout.describe(dataset), notes=notes
        )

    def forward(self, images: Tensor) -> Any:
        inputs = self.layout.arrange(images)
        names = self.outputs.scores
        if not names:
            labels = self.runtime(inputs, self.outputs.labels[:1])[0]
            return torch.from_numpy(one_hot(labels, self.classes)).to(images.device)
        wants_gradient = inputs.requires_grad and torch.is_grad_enabled()
        if self._traced:
            scores = self._traced(inputs)
        elif self.conversion and (self._is_copy or wants_gradient):
            scores = self._differentiable_scores(self.conversion, inputs)
        else:
            scores = self._runtime_scores(inputs)
        return scores[0] if len(names) == 1 else dict(zip(names, scores, strict=True))

    def _runtime_scores(self, inputs: Tensor) -> list[Tensor]:
        skipped = self._skipped_activations(for_proofs=WANTS_OWN_OUTPUTS.get())
        names = [*dict.fromkeys([*self.outputs.scores, *(a.logits for a in skipped.values())])]
        tensors = map(torch.from_numpy, self.runtime(inputs, names))
        values = {
            name: tensor.to(inputs.device, torch.promote_types(tensor.dtype, torch.float32))
            for name, tensor in zip(names, tensors, strict=True)
        }
        scores = {name: values[name] for name in self.outputs.scores}
        for name, activation in skipped.items():
            scores[name] = activation.exact_scores(values[activation.logits], values[name])
        return list(scores.values())

    def _differentiable_scores(self, conversion: Conversion, inputs: Tensor) -> list[Tensor]:
        activations = self.final_activations
        scores = [
            activations[name].scores(values) if name in activations else values
            for name, values in zip(self.outputs.scores, conversion(inputs), strict=True)
        ]
        if conversion.is_approximate or any(a.may_tie for a in activations.values()):
            return list(map(_straight_through, scores, self._runtime_scores(inputs)))
        return scores

    def _serve_as_copy(self) -> None:
        """Use the conversion for every pass, on whole batches even if the file takes one image.

        If the graph depends on its batch size, the copy fails or disagrees, and is not used.
        """
        self._is_copy = True
        if self.conversion and self.layout.has_batch:
            self.conversion.batching = "whole"

    def _keep_to_torch(self) -> None:
        """Use only a traced conversion from now on, so that a verifier can export the model."""
        super()._keep_to_torch()
        assert self.conversion is not None
        for activation in self.final_activations.values():
            if activation.may_tie and activation.columns == 1:
                raise ModelError(
                    f"the steps around its last {activation.name} may move its boundary"
                )
        conversion = self.conversion
        if (names := self._score_values(for_proofs=True)) != self._score_values():
            model = onnx.ModelProto.FromString(self.runtime.content)
            conversion = Conversion(model, self.layout, names, is_approximate=False)
        self._traced = TracedConversion(conversion)

    def _skipped_activations(self, *, for_proofs: bool) -> dict[str, FinalActivation]:
        """Return the final activations that are skipped. A proof must include any that can tie."""
        activations = self.final_activations.items()
        return {name: a for name, a in activations if not (for_proofs and a.may_tie)}

    def _score_values(self, *, for_proofs: bool = False) -> list[str]:
        """Return the name of the graph's value that gives each output's scores."""
        skipped = self._skipped_activations(for_proofs=for_proofs)
        return [skipped[name].logits if name in skipped else name for name in self.outputs.scores]

    def _declare(self, declared: Declaration) -> None:
        """Apply the metadata, except where the graph itself gives the size or the class names."""
        if any(self.layout.size):
            declared = declared.without("image_size")
        if self.class_names:
            declared = replace(declared, class_names=None)
        declared.apply_to(self)

    def _find_outputs(self, inputs: Tensor, ignored: set[str]) -> Outputs:
        try:
            found = find_outputs(self.runtime.try_out(inputs[:1]), self.layout.batch or 1, ignored)
        except ModelError as error:
            size = format_shape(self.layout.size_for(self.dataset.shape))
            fix = "Export it again." if all(self.layout.size) else "Give its --image-size."
            raise InputError(f"ONNX Runtime fails on a {size} image ({error}). {fix}") from error
        if self.layout.batch:
            return found
        try:
            return find_outputs(self.runtime.try_out(inputs[:3]), 3, ignored)
        except (ModelError, InputError):  # The file declares a free batch, but fixes it at 1.
            self.layout = self.runtime.layout = replace(self.layout, batch=1)
            return found

    def _labels_follow_scores(self, inputs: Tensor) -> bool:
        """Return whether the label has the top score, which a voting SVM's need not have."""
        if not (self.outputs.labels and self.outputs.scores):
            return True
        labels, scores = self.runtime(inputs, [self.outputs.labels[0], self.outputs.scores[0]])
        chosen = one_hot(labels, self.classes) == 1
        return chosen.shape == scores.shape and np.array_equal(scores[chosen], scores.max(1))

    def _find_final_activations(self, model: Proto, inputs: Tensor) -> dict[str, FinalActivation]:
        """Find each output's final activation, and make its logits an output of `model` too."""
        candidates = {name: tail_candidates(model.graph, name) for name in self.outputs.scores}
        if not (logit_names := [name for tails in candidates.values() for name in tails]):
            return {}
        add_outputs(model.graph, logit_names)
        self.runtime = Runtime(model, self.layout, singly=self.runtime.singly)
        count = self.layout.batch or 3
        values = self.runtime.try_out(inputs[:count])
        found, is_multi_label = {}, self.dataset.task == "multi-label"
        for output, tails in candidates.items():
            for name, operators in tails.items():
                activation = try_candidate(
                    model, output, name, operators, values[name], count, is_multi_label
                )
                if activation:
                    found[output] = activation
                    break
        return found

    def _use_labels(self, inputs: Tensor) -> ModelTraits:
        """Match the labels of a file that has no scores to the classes, or refuse the file."""
        labels = self.runtime(inputs, self.outputs.labels[:1])[0]
        if labels.dtype == object and self.class_names != self.classes:
            self.classes = list(self.class_names or self.dataset.class_names)
        if np.isnan(one_hot(labels, self.classes)).all():
            raise InputError(
                f"it returns only labels, such as {labels.item(0)!r:.60}, and they are no classes "
                f"of {self.dataset.name}. Export it to return scores."
            )
        return ModelTraits(offers="labels", notes=("has only its labels to attack.",))

    def _convert(self, model: Proto, inputs: Tensor) -> ModelTraits:
        """Convert the file to torch. If that fails, the model offers only its scores."""
        is_approximate = is_quantised(model) or self.layout.dtype == torch.uint8
        names = self._score_values()
        conversion = None
        try:
            conversion = Conversion(model, self.layout, names, is_approximate)
            check_conversion(conversion, model, self.runtime, inputs, names)
        except Exception as error:
            where = ""
            # The note must be given even if the search for its cause fails too.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                if conversion and (operator := find_failing_operator(conversion, inputs)):
                    where = f" at the operator {operator}"
            note = (
                f"is attacked without gradients, because its conversion to torch failed{where} "
                f"({describe(error)[:200].rstrip('.')})."
            )
            return ModelTraits(offers="scores", notes=(note,))
        self.conversion = conversion
        return ModelTraits(stand_in=is_approximate)

    def _notes(self) -> Iterator[str]:
        if self.layout.is_order_guessed:
            yield (
                "takes a flat colour image, and is given one channel after another. If it wants "
                "one pixel after another, export it with an input of N×H×W×3."
            )
        if activation := next(iter(self.final_activations.values()), None):
            yield (
                f"ends in {activation.name}, so attacks use the logits before that. The file's "
                "own output decides every prediction."
            )


def _numbered(classes: int) -> list[str]:
    return [str(label) for label in range(classes)]


def _straight_through(approximate: Tensor, exact: Tensor) -> Tensor:
    """Return the `exact` scores with the gradient of the `approximate` ones."""
    detached = approximate.detach()
    if detached.min() >= 0 and (detached.sum(1) - 1).abs().max() < 0.02:
        # These are probabilities, whose logarithm an attack will take. One that was rounded to 0
        # gets a tiny value, and the gradient is passed on in log space.
        exact = exact.where(exact > 0, detached.clamp(1e-30, 1e-6))
        logs = approximate.clamp_min(1e-30).log()
        return exact * (logs - logs.detach()).exp()
    return exact + (approximate - detached)
