"""The weights of a scikit-learn classifier that chooses the largest of some linear scores.

An estimator is known by the class that defines its `predict`, so a subclass with a rule of its own
is not taken for linear.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from harness.records.schema import Array

_LINEAR = ("LinearClassifierMixin", "_RidgeClassifierMixin")


class LinearForm(NamedTuple):
    weight: Array
    """A matrix of classes × features, in the order of the estimator's `classes_`."""
    bias: Array
    scalers: tuple[tuple[Array, Array], ...] = ()
    """The scale and the shift of each step that comes before the classifier."""


def linear_form(estimator: Any) -> LinearForm | None:
    """Return the estimator's weights, or None if it is not linear."""
    owner = _defining_class(estimator, "predict")
    if owner == "BaseSearchCV":
        return linear_form(estimator.best_estimator_)
    if owner == "Pipeline":
        return _pipeline_form([step for _, step in estimator.steps])
    if owner == "OneVsRestClassifier":
        return _one_against_the_rest_form(estimator.estimators_)
    # With more classes, a support vector machine decides by votes between pairs.
    is_binary_svm = owner == "BaseSVC" and len(estimator.classes_) == 2
    if not (owner in _LINEAR or (is_binary_svm and estimator.kernel == "linear")):
        return None
    weight = scipy.sparse.csr_matrix(estimator.coef_, dtype=np.float64).toarray()
    return _per_class_form(weight, np.broadcast_to(estimator.intercept_, len(weight)))


def _per_class_form(weight: Array, bias: Array) -> LinearForm:
    """Return a form with a row for each class. A binary classifier's first class scores 0."""
    if len(weight) == 1:
        weight, bias = np.pad(weight, ((1, 0), (0, 0))), np.pad(bias, (1, 0))
    return LinearForm(weight, bias)


def _one_against_the_rest_form(estimators: list[Any]) -> LinearForm | None:
    forms = [form for form in map(linear_form, estimators) if form and not form.scalers]
    if len(forms) < len(estimators):
        return None
    weight, bias = [form.weight[1] for form in forms], [form.bias[1] for form in forms]
    return _per_class_form(np.array(weight), np.array(bias))


def _pipeline_form(steps: list[Any]) -> LinearForm | None:
    form = linear_form(steps[-1])
    used = [step for step in steps[:-1] if step not in (None, "passthrough")]
    scalers = [*filter(None, map(_scale_and_shift, used))]
    if form is None or len(scalers) < len(used):
        return None
    return form._replace(scalers=(*scalers, *form.scalers))


def _scale_and_shift(scaler: Any) -> tuple[Array, Array] | None:
    owner = None if getattr(scaler, "clip", False) else _defining_class(scaler, "transform")
    if owner == "MinMaxScaler":
        return scaler.scale_, scaler.min_
    if owner == "StandardScaler":
        centre = scaler.mean_ if scaler.with_mean else 0.0
    elif owner in ("RobustScaler", "MaxAbsScaler"):
        centre = scaler.center_ if getattr(scaler, "with_centering", False) else 0.0
    else:
        return None
    scale = 1 / np.asarray(1 if scaler.scale_ is None else scaler.scale_, np.float64)
    return scale, -centre * scale


def _defining_class(estimator: Any, method: str) -> str | None:
    """Return the name of the class that defines this method, if that class is scikit-learn's."""
    kind = next((base for base in type(estimator).__mro__ if method in vars(base)), object)
    is_own = kind.__module__.startswith("sklearn.") and method not in vars(estimator)
    return kind.__name__ if is_own else None
