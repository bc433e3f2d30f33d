"""A scikit-learn classifier as a model. Its `predict` decides, even against its own scores."""

import pickle
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError, NotCovered, short_list
from harness.core.info import DatasetInfo, ModelTraits
from harness.loading.adapters.function import ClassFinder, hash_as_tensor
from harness.loading.adapters.sklearn_linear import linear_form

_SCORING_METHODS = ("decision_function", "predict_proba")
# The three numbers below are our choice.
_LEAST_AGREEMENT = 0.75
"""The share of images on which a method's scores must agree with `predict`. Ties disagree."""
_SLIGHT_MARGIN = 1e-3
"""The relative margin that the class of `predict` gets if its score is not the highest."""
_ABSENT_CLASS_OFFSET = 50
"""The distance in logits from the lowest score down to a class that the estimator lacks."""


def is_estimator(model: object) -> bool:
    return not callable(model) and hasattr(model, "predict") and hasattr(model, "get_params")


class EstimatorAdapter(ModelAdapter):
    """A fitted classifier that gets flattened images, and offers scores or only labels."""

    identity: Tensor

    def __init__(self, dataset: DatasetInfo, estimator: Any) -> None:
        super().__init__(dataset)
        self.estimator = estimator
        self.title = type(estimator).__name__
        if not hasattr(estimator, "classes_"):
            raise InputError(f"The {self.title} is no fitted classifier. Fit one, and pass that.")
        self.labels = np.asarray(estimator.classes_).tolist()
        order = ", one channel after another" if dataset.shape[0] > 1 else ""
        self.model_traits = ModelTraits(offers="scores", preprocessing=f"flattened{order}")
        self.outputs = self._assign_outputs()
        self.methods = [name for name in _SCORING_METHODS if hasattr(estimator, name)]
        self.has_answered = False
        self.register_buffer("identity", hash_as_tensor(_hash(estimator)))

    def forward(self, images: Tensor) -> Tensor:
        features = images.detach().flatten(1).cpu().numpy()
        wanted = getattr(self.estimator, "n_features_in_", features.shape[1])
        if wanted != features.shape[1]:
            raise InputError(
                f"The {self.title} takes {wanted} features, and the images of {self.dataset.name} "
                f"are {'×'.join(map(str, images.shape[1:]))}. Use the data that it was fitted for, "
                "or set --image-size and --channels."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            answers = np.ravel(self.estimator.predict(features)).tolist()
            chosen = np.array([*map(self.labels.index, answers)])
            if not self.has_answered:
                self._choose_method(features, chosen)
            scores = self._scores(self.methods[0], features) if self.methods else None
        return torch.from_numpy(self._as_outputs(scores, chosen)).to(images.device)

    def _keep_to_torch(self) -> None:
        """Replace `forward` by torch operations for verification, if the classifier is linear."""
        order = np.argsort(self.outputs)
        linear = linear_form(self.estimator)
        if linear is None or sorted(self.outputs) != [*range(self.dataset.classes)]:
            raise NotCovered(
                f"it is a {self.title}, and only linear classifiers that have all the data's "
                "classes are covered"
            )

        def tensor(values: NDArray[Any]) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=self.identity.device)

        scalers = [(tensor(scale), tensor(shift)) for scale, shift in linear.scalers]
        weight, bias = tensor(linear.weight[order]), tensor(linear.bias[order])

        def forward(images: Tensor) -> Tensor:
            features = images.flatten(1).double()
            for scale, shift in scalers:
                features = features * scale + shift
            return features @ weight.T + bias

        self.forward = forward  # type: ignore[method-assign]

    def _assign_outputs(self) -> list[int]:
        """Return the output for each of the estimator's classes, with the data's classes first."""
        names, count = self.dataset.class_names, self.dataset.classes
        found = zip(self.labels, map(ClassFinder(self.dataset), self.labels), strict=True)
        outputs = {
            label: index for label, index in found if index is not None and 0 <= index < count
        }
        others = [label for label in self.labels if label not in outputs]
        is_numbered = all(name.isdecimal() for name in names)
        if others and is_numbered and len(self.labels) == count:
            note = f"has the classes {short_list(self.labels)}, which are taken as 0, 1 and so on."
            self.model_traits = replace(self.model_traits, notes=(note,))
            return [*range(count)]
        if others and len(outputs) < count:
            raise InputError(
                f"The {self.title} has the classes {short_list(self.labels)}, and "
                f"{self.dataset.name} has {short_list(names)}. Name them alike."
            )
        if others:
            self.class_names = (*names, *map(str, others))
        outputs |= {label: count + index for index, label in enumerate(others)}
        return [outputs[label] for label in self.labels]

    def _choose_method(self, features: NDArray[Any], chosen: NDArray[Any]) -> None:
        """Keep the methods that give a score for each class, which one-against-one does not."""

        def follows_predict(method: str) -> bool:
            scores = self._scores(method, features)
            fits = scores.shape[1] == len(self.labels)
            return bool(fits and np.mean(scores.argmax(1) == chosen) >= _LEAST_AGREEMENT)

        self.methods = [*filter(follows_predict, self.methods)]
        self.has_answered = True
        if not self.methods:
            self.model_traits = replace(self.model_traits, offers="labels")

    def _scores(self, method: str, features: NDArray[Any]) -> NDArray[Any]:
        scores = np.array(getattr(self.estimator, method)(features), np.float64)
        if method == "predict_proba":
            return np.asarray(np.log(scores + 1e-30))
        return scores if scores.ndim == 2 else np.stack([np.zeros_like(scores), scores], 1)

    def _as_outputs(self, scores: NDArray[Any] | None, chosen: NDArray[Any]) -> Any:
        """Put the scores in the order of the outputs, with the class of `predict` on top."""
        columns = max(self.dataset.classes, max(self.outputs) + 1)
        if scores is None:
            return np.eye(columns)[np.array(self.outputs)[chosen]]
        cells = np.arange(len(chosen)), chosen
        score = scores[cells]
        scores[cells] = -np.inf
        other = scores.max(1)
        scores[cells] = np.where(score > other, score, other + _SLIGHT_MARGIN * (1 + abs(other)))
        rows = np.repeat(scores.min(1, keepdims=True) - _ABSENT_CLASS_OFFSET, columns, 1)
        rows[:, self.outputs] = scores
        return rows


def _hash(estimator: object) -> str:
    import joblib  # Every run imports this module, and few have an estimator.

    try:
        return str(joblib.hash(estimator))
    except (pickle.PicklingError, TypeError, AttributeError):
        return ""  # Without a hash, only a replay can detect that the estimator has changed.
