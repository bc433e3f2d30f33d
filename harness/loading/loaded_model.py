"""A model that is bound to a data set, with its classes, its weights and the probe's results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from harness.config.settings import Settings
from harness.core.errors import InputError, NotCovered
from harness.core.inference.frozen_model import FrozenModel
from harness.core.inference.pass_counts import PROBE_QUERIES, QueryCap, Tally
from harness.core.inference.repeatability import DRAWS
from harness.core.info import ModelTraits
from harness.core.scoring import Scoring
from harness.core.storage import digest
from harness.core.threat import Threat
from harness.data.labels.class_mapping import ClassMap, map_classes
from harness.data.splits import Dataset, Indices, Split, hold_out, shuffled
from harness.loading.adapters.function import FunctionAdapter
from harness.loading.building import BuiltModel
from harness.loading.certifiable import checked_network
from harness.loading.detector_fitting import TrainingBatches, fit_detectors, needs_training_images
from harness.loading.input_spec.discovery import discover_interface, discover_output_kind
from harness.loading.probe.diagnosis import diagnose
from harness.loading.targets import choose_targets
from harness.loading.trained_weights import TrainedWeights
from harness.records.manifest import Diagnosis, seeded_name
from harness.runtime.environment import seed_everything
from harness.training.cache import state_hash
from harness.verification.contract import Certifier
from harness.verification.graph.checked import CheckedNetwork

# These numbers are our choice. More images give a more reliable probe or detector, and cost time.
_QUICK_FITTING_IMAGES = 2000
_PROBE_IMAGES = 32
_COSTLY_PROBE_IMAGES = 8
"""The probe's images for a remote service, or for images of more than `_LARGE_IMAGE` values."""
_LARGE_IMAGE = 3 * 64 * 64


@dataclass(eq=False)
class LoadedModel:
    """A built model on its device. `diagnosis` and `weights_hash` are set by the probe."""

    built: BuiltModel
    data: Dataset
    device: torch.device
    settings: Settings
    smoothing: Certifier | None = None
    """The smoothing method, if this model is another model under noise."""
    repeat: int = 0
    """Under `--seeds`, the amount by which the training seed exceeds the run's seed."""
    model: FrozenModel = field(init=False)
    probe_tally: Tally = field(init=False)
    """The count of the passes that belong to no work item."""
    awaits_fitting: bool = field(init=False)
    """True while detectors remain to be fitted, so that some signals are not yet known."""
    classes: ClassMap = field(init=False)
    diagnosis: Diagnosis = field(init=False)
    weights: TrainedWeights = field(init=False)
    weights_hash: str = field(init=False, default="")
    revision: str = field(init=False, default="")
    """A token that changes whenever a replay shows that the model's behaviour has changed."""

    def __post_init__(self) -> None:
        self._views: dict[int, Split] = {}
        self._network: CheckedNetwork | str | None = None
        self.weights = TrainedWeights(self.built, self.device, fresh=self.settings.fresh)
        self._bind()

    def _bind(self) -> None:
        """Find out how to call the model, and match its classes to the data's."""
        built, adapter = self.built, self.built.adapter
        cap = self._query_cap()
        images, _ = self.probe_images()
        interface = discover_interface(self.name, adapter, images, self.settings.batch_size, cap)
        self.model = interface.model
        self.probe_tally = self.model.tally
        wants_fitting = bool(self.settings.detectors) or not self.model.is_fitted
        self.awaits_fitting = wants_fitting and self.settings.scores_signals
        outputs = interface.output_count
        try:
            self.classes = map_classes(self.data, self.name, outputs, adapter.class_names)
        except InputError as error:  # The notes may name another output that would fit.
            raise InputError(" ".join([str(error), *interface.notes])) from error
        declared = (f"{self.name} {note}" for note in adapter.model_traits.notes)
        self.notes = (*built.notes, *declared, *interface.notes, *self.classes.notes)
        if built.job and self.classes.outputs.tolist() != [*range(self.data.info.classes)]:
            raise InputError(
                f"{self.name} would be trained on the data's class order, but its class_names "
                "give another. Remove them, or set them to dataset.class_names."
            )
        if self._fits_on_images and not (self.data.train and len(self.data.train) > 1):
            raise InputError(
                f"The detector of {self.name} must be fitted, but {self.data.info.name} has no "
                "training split. Add one (x_train and y_train, or a train/ folder), or pass "
                + ("only --detectors squeezing." if self.model.is_fitted else "--no-detection.")
            )

    def _query_cap(self) -> QueryCap | None:
        most = self.settings.max_queries
        if not (most and self.is_black_box):
            return None
        if most < PROBE_QUERIES:
            raise InputError(
                f"--max-queries {most} is too few for {self.name}: the probe alone may take "
                f"{PROBE_QUERIES}, and a strong attack takes thousands for each image. Raise it."
            )
        return QueryCap(most)

    @property
    def name(self) -> str:
        return self.name_with_seed(self.built.name)

    def name_with_seed(self, name: str) -> str:
        return seeded_name(name, self.settings.seed, self.repeat)

    @property
    def traits(self) -> ModelTraits:
        return self.built.adapter.model_traits

    @property
    def is_black_box(self) -> bool:
        return self.traits.offers != "gradients"

    @property
    def may_be_a_service(self) -> bool:
        """True if the model may be remote, so that a query can cost money or fail."""
        is_function = any(
            isinstance(part, FunctionAdapter) for part in self.built.adapter.modules()
        )
        return is_function or (self.is_black_box and self.settings.max_queries is not None)

    @property
    def can_be_audited(self) -> bool:
        """False if every survivor must get the full attack.

        A black box has no short search to measure progress by, and the votes of a smoothed model
        say little about an image's margin.
        """
        return not (self.is_black_box or self.smoothing)

    @property
    def needs_calibration(self) -> bool:
        """True if detection thresholds are set. A costly model gets none for baselines alone."""
        is_costly = self.is_black_box or self.smoothing
        return not is_costly or bool(self.signals or self.settings.ood)

    @property
    def network(self) -> CheckedNetwork:
        """The network on which bounds are computed. A model without one raises `NotCovered`."""
        if self._network is None:
            uncounted = replace(self.model, tally=Tally())
            self._network = checked_network(uncounted, self.diagnosis, self.probe_images()[0][:4])
        if isinstance(self._network, str):
            raise NotCovered(self._network)
        return self._network

    def smoothed(self, method: Certifier, threats: Sequence[Threat]) -> "LoadedModel":
        """Make and probe a smoothed model with no signals. This model must have been probed."""
        adapter = method.wrap(self.model)
        name = method.wrapped_name(self.built.name)
        built = replace(self.built, name=name, adapter=adapter, job=None, notes=())
        settings = replace(self.settings, detectors=())
        smoothed = LoadedModel(built, self.data, self.device, settings, method, self.repeat)
        smoothed.weights = self.weights
        smoothed.fit_and_probe(threats)
        return smoothed

    @property
    def signals(self) -> tuple[str, ...]:
        return self.model.signals or () if self.settings.scores_signals else ()

    @property
    def past_boundary(self) -> bool:
        """True if attacks go on after they have broken an image."""
        # With random outputs, an early stop would settle for one lucky draw.
        is_asked = self.settings.full_budget or self.scoring.ranks_scores
        return bool(self.signals) or self.diagnosis.random or is_asked

    @property
    def scoring(self) -> Scoring:
        return self.settings.scoring

    def values_per_image(self, size: Sequence[int]) -> int:
        """Return how many numbers a work item holds for an image of this height and width."""
        return self.image_shape[0] * math.prod(size)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape of the images that are attacked."""
        return self.view(self.data.test).shape

    def view(self, split: Split) -> Split:
        """Return the split with its image files resized and cropped for this model."""
        framing = self.built.framing
        if id(split) not in self._views:
            self._views[id(split)] = split.framed(framing) if framing else split
        return self._views[id(split)]

    def labels(self, split: Split, indices: Indices) -> Tensor:
        """Return the true classes of these images as outputs of the model."""
        return torch.from_numpy(self.classes.outputs[split.labels[indices]])

    def targets(self, split: Split, indices: Indices) -> Indices | None:
        """Return each image's target as an output of the model, or None without `--target`."""
        if (target := self.settings.target) is None:
            return None
        labels = self.labels(split, indices).numpy()
        return choose_targets(
            target, self.data.info, self.classes, labels, indices, self.settings.seed
        )

    def probe_images(self) -> tuple[Tensor, Indices]:
        """Return a few fixed test images on the device, and their indices."""
        view = self.view(self.data.test)
        is_costly = math.prod(view.shape) > _LARGE_IMAGE or self.may_be_a_service
        count = _COSTLY_PROBE_IMAGES if is_costly else _PROBE_IMAGES
        indices = shuffled(len(view), 0)[:count]
        return view.read(indices).to(self.device), indices

    def labelled_probe_images(self) -> tuple[Tensor, Tensor]:
        images, indices = self.probe_images()
        return images, self.labels(self.data.test, indices).to(self.device)

    def fit_and_probe(self, threats: Sequence[Threat], *, random: bool = False) -> None:
        """Fit the detectors and run the probe. Pass `random` if the model is known to be random."""
        self.model.tally = self.probe_tally
        self._network = None
        random = random or self.smoothing is not None
        if self.awaits_fitting:
            self._fit_detectors()
        seed_everything(0)
        draws = self.settings.draws or DRAWS
        self.diagnosis = diagnose(
            self.model, *self.labelled_probe_images(), threats, random=random, draws=draws
        )
        if not self._fits_on_images:
            self.weights_hash = state_hash(self.built.adapter.state_dict())

    def fitting_batches(self) -> TrainingBatches | None:
        """Return the images for fitting detectors. Validation images are kept for thresholds."""
        if not (self._fits_on_images and self.data.train):
            return None
        most = _QUICK_FITTING_IMAGES if self.settings.quick else None
        indices = hold_out(self.data.train)[0][:most]
        view = self.view(self.data.train)
        return TrainingBatches(
            view, indices, self.classes.outputs, self.model.batch_size, self.device
        )

    @property
    def fingerprint(self) -> str:
        """A hash of the model's weights, code and classes. `revision` covers other changes."""
        outputs = self.classes.outputs.tolist()
        return digest(self.name, self.weights_hash, self.built.code, outputs, *self._behaviour())

    def _behaviour(self) -> list[object]:
        """Return what else decides the records, which here is the data that detectors fit on."""
        train = self.data.train
        return [train.fingerprint] if self._fits_on_images and train else []

    @property
    def _fits_on_images(self) -> bool:
        settings = self.settings
        return not settings.no_detection and needs_training_images(self.model, settings.detectors)

    def _fit_detectors(self) -> None:
        # `verify` fits nothing, so the hash is of the weights as they are loaded.
        self.weights_hash = state_hash(self.built.adapter.state_dict())
        seed_everything(self.settings.seed)
        images = self.probe_images()[0]
        self.model.output = discover_output_kind(self.model, images)
        fit_detectors(self.model, self.settings.detectors, images, self.fitting_batches())
        self.awaits_fitting = False
