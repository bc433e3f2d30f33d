"""Whether a model is one fixed function of one image, as a proof needs; and then its network."""

from torch import Tensor

from harness.bounds.checked import CheckedNetwork
from harness.core.adapter import ModelAdapter
from harness.core.errors import NotCovered, describe
from harness.core.frozen_model import FrozenModel
from harness.records.manifest import Diagnosis
from harness.subjects.copying import private_copy

DEPENDS_ON_BATCH = "its answer for an image depends on the rest of the batch"


def checked_network(model: FrozenModel, seen: Diagnosis, images: Tensor) -> CheckedNetwork | str:
    """Or else the cause why it has none."""
    causes = {
        "its outputs are random": seen.random,
        "it is quantised": seen.stand_in,
        DEPENDS_ON_BATCH: seen.batch_dependent,
        "its predict and its forward give different logits": seen.predict_differs,
        "it runs in half precision": model.dtype.itemsize < 4,
    }
    if cause := next((text for text, holds in causes.items() if holds), None):
        return cause
    try:
        private = private_copy(model.adapter)
        assert isinstance(private, ModelAdapter)
        return CheckedNetwork.of(model, private, images)
    except NotCovered as error:
        return str(error)
    except Exception as error:  # the attacks need no graph, so they go on
        return f"its graph could not be read ({describe(error)[:160]})"
