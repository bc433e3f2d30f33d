"""The plan for one model under one threat model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from harness.core.threat import Ball, Threat
from harness.core.traits import Kind
from harness.loading.groups import DatasetModels
from harness.loading.loaded_model import LoadedModel
from harness.protocol.attacks import NamedAttack
from harness.protocol.certifiers import NamedCertifier
from harness.protocol.data_protocol import Protocol, Selection, Sweep
from harness.protocol.presets import Condition
from harness.records.manifest import UniversalEntry
from harness.records.schema import CALIBRATION


@dataclass(frozen=True)
class PlannedAttack:
    attack: NamedAttack
    cumulative: bool
    """True if the attack sees only the images that earlier stages have not broken."""
    feeds_auc: bool
    """True if detectors are scored on the attack's images."""
    after_gradients: bool = False
    """True if an iterative attack ran earlier, and the probe found the gradients sound."""
    audit_stage: int = 0
    """The attack's stage in the full attack, counted from 1, or 0 if it is not part of that."""
    may_use_bfloat16: bool = False
    """True if the attack only serves the worst case of `standard`, so it may search in bfloat16."""

    @property
    def searches_by_queries(self) -> bool:
        traits = self.attack.traits
        return traits.kind in (Kind.QUERY, Kind.UNDECLARED) and not traits.tries_all


@dataclass(frozen=True)
class PlannedStage:
    steps: tuple[PlannedAttack, ...]
    when: Condition | None
    """The condition for running the stage, or None if the stage is certain to run."""
    is_in_full_attack: bool = False


@dataclass(frozen=True, eq=False)
class ModelPlan:
    group: DatasetModels
    loaded: LoadedModel
    sweep: Sweep
    stages: tuple[PlannedStage, ...]
    """Every stage of the threat is listed, with no steps if none applies to this model."""
    most_queries: int | None = None
    """The queries that `--max-queries` leaves each attack, for one image at one budget."""
    certifiers: tuple[NamedCertifier, ...] = ()
    uncertified: Mapping[str, str] = field(default_factory=dict)
    """The reason for each certifier that cannot run on this model."""
    universal: tuple[UniversalEntry, ...] = ()
    """Under `--universal`, the perturbations that have been fitted."""

    @property
    def protocol(self) -> Protocol:
        return self.group.protocol

    @property
    def threat(self) -> Threat:
        return self.sweep.threat

    @property
    def steps(self) -> list[PlannedAttack]:
        return [step for stage in self.stages for step in stage.steps]

    def is_audited(self, step: PlannedAttack) -> bool:
        """Return whether the audit chooses which survivors this step sees."""
        return bool(step.audit_stage) and self.loaded.can_be_audited

    @property
    def audit_shares_budgets(self) -> bool:
        """Whether the audit may assume that an attack is no weaker at a larger budget."""
        is_audited = any(map(self.is_audited, self.steps))
        return is_audited and bool(self.threat.nested) and self._has_plain_gradients

    @property
    def may_use_copies(self) -> bool:
        """Whether attacks may search on fast copies of the model."""
        loaded, probe = self.loaded, self.loaded.diagnosis
        is_unusual = probe.batch_dependent or loaded.may_be_a_service
        is_float32_classifier = loaded.scoring.has_one_class and loaded.model.dtype == torch.float32
        return is_float32_classifier and probe.has_sound_gradients and not is_unusual

    @property
    def _has_plain_gradients(self) -> bool:
        """Whether the model is a classifier in which the probe found no hint of masking."""
        probe = self.loaded.diagnosis
        has_hint = probe.batch_dependent or probe.inner_views or probe.uses_bpda or probe.jump
        return self.loaded.scoring.has_one_class and probe.has_sound_gradients and not has_hint

    def copy_dtype(self, step: PlannedAttack) -> torch.dtype | None:
        """Return the precision of the fast copy on which a step searches, or None for no copy."""
        attack, traits = step.attack, step.attack.traits
        is_search = attack.is_built_in and attack.attack._is_by_image and not traits.uses("signals")
        if not (is_search and self.may_use_copies and isinstance(self.threat, Ball)):
            return None
        # Rounding would drown the small changes of margin by which a query attack finds its way.
        may_round = step.may_use_bfloat16 and traits.uses("gradients")
        return torch.bfloat16 if may_round and self._has_plain_gradients else torch.float32

    @property
    def unattacked(self) -> dict[str, Selection]:
        skipped = None if self.loaded.needs_calibration else CALIBRATION
        selections = self.protocol.unattacked_for(is_trained_here=self.loaded.built.job is not None)
        return {name: selection for name, selection in selections.items() if name != skipped}
