"""Running the methods of `--certify` after the attacks, and checking their claims against them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harness.config.settings import Settings
from harness.core.errors import ModelError, OutOfTime
from harness.engine.counterexamples import counterexample_item
from harness.engine.executors.dispatch import Dispatcher, Pending
from harness.engine.executors.work import CertificationTask
from harness.engine.items import CertificationItem, Item, slices
from harness.engine.model_state import ModelState
from harness.engine.resume.reuse import StoredWork
from harness.engine.solver_turns import run_in_turns
from harness.protocol.certifiers import NamedCertifier
from harness.records.certificates import Certificates
from harness.records.manifest import Manifest
from harness.records.model_records import is_correct
from harness.records.opening import open_records
from harness.records.schema import CERTIFY, CLEAN, COUNTEREXAMPLE, Array
from harness.verification.independence import DEPENDS_ON_BATCH


@dataclass
class CertificationRunner:
    stored: StoredWork
    manifest: Manifest
    dispatcher: Dispatcher
    settings: Settings
    run_attack_items: Callable[[str, list[Item]], None]

    def run(self, method: NamedCertifier, models: Sequence[ModelState]) -> None:
        self._withdraw_unsound(models)
        items = {
            model: list(self._items(method, model)) for model in models if _is_due(method, model)
        }
        stems = self._run_items(method, [item for group in items.values() for item in group])
        self._withdraw_unsound(models)
        for model, group in items.items():
            if _is_due(method, model) and group[0].attack_id not in self.dispatcher.failed:
                files = sorted(stem for item in group for stem in stems[item])
                model.entry.certificates[method.name] = files
                self._judge_counterexamples(model, {item: stems[item] for item in group})
                if not method.smoothing:
                    _require_no_conflict(method, self._certificates(model))

    def _withdraw_unsound(self, models: Sequence[ModelState]) -> None:
        """Withdraw a model's certificates under all threat models if a fault showed under one."""
        batch_dependent = [
            model.plan.loaded.model.adapter
            for model in models
            if model.entry.diagnosis.batch_dependent or model.entry.observed.batch_dependent
        ]
        for model in models:
            reason = self.dispatcher.not_covered.get(model.plan.loaded)
            # A smoothed model holds its base classifier as one of its modules.
            if any(part in batch_dependent for part in model.plan.loaded.model.adapter.modules()):
                reason = DEPENDS_ON_BATCH
            if reason:
                model.entry.certificates.clear()
                for method in model.plan.certifiers:
                    if not method.certifier.builds_on:
                        model.entry.uncertified[method.name] = reason

    def _certificates(self, model: ModelState) -> Certificates:
        return Certificates(open_records(self.stored.folder, self.manifest, model.entry))

    def _items(self, method: NamedCertifier, model: ModelState) -> Iterator[CertificationItem]:
        """Yield items that ask about the images which attacks and earlier methods left unknown."""
        plan, certifier, known = model.plan, method.certifier, self._certificates(model)
        unknown = known.unknown
        broken = ~known.unbroken & (np.array(known.model.budgets)[:, None] > 0)
        was_correct = is_correct(known.model.clean)
        shortfalls = np.zeros(unknown.shape)
        if known.methods:
            shortfalls = known.records(known.methods[-1])["shortfall"]
        images = plan.protocol.unattacked[CLEAN]
        for start, indices in slices(plan.loaded, images, certifier.images_per_slice):
            rows = known.model.clean["index"].searchsorted(indices)
            # A solver spends no time on the soundness check of a slice where it claims nothing.
            is_idle = certifier.seconds and not unknown[:, rows].any()
            count = 0 if is_idle else certifier.broken_images_checked
            task = CertificationTask(
                certifier,
                unknown=unknown[:, rows],
                broken=_barely_broken(broken[:, rows], was_correct[rows], count),
                shortfalls=shortfalls[:, rows],
            )
            yield CertificationItem(
                plan,
                CERTIFY + method.name,
                planned=None,
                source=plan.loaded.view(plan.protocol.data.test),
                start=start,
                indices=indices,
                method=method,
                task=task,
            )

    def _run_items(
        self, method: NamedCertifier, items: list[CertificationItem]
    ) -> dict[Item, list[str]]:
        """Run the items that are not stored, and return the record files of all items."""
        if method.certifier.seconds:
            limit = self.settings.time_limit
            return run_in_turns(method, items, self.stored, self.dispatcher, limit)
        stems: dict[Item, list[str]] = {}
        missing: dict[CertificationItem, tuple[float, ...]] = {}
        for item in items:
            stems[item], budgets = self.stored.usable(item, item.is_answered_by)
            if budgets:
                missing[item] = budgets
        if missing and not self.dispatcher.may_work:
            raise OutOfTime
        pending = [Pending(item, budgets) for item, budgets in missing.items()]
        for finished, result in self.dispatcher.run(f"Certificates ({method.name})", pending):
            stems[finished].append(self.stored.add(finished, result))
        return stems

    def _judge_counterexamples(
        self, model: ModelState, stems: dict[CertificationItem, list[str]]
    ) -> None:
        records = {item: self.stored.folder.read(stems[item]) for item in stems}
        if any(table[COUNTEREXAMPLE].notna().any() for table in records.values()):
            earlier = dict(model.revisions)
            self.run_attack_items(
                f"Counterexamples for {model.entry.model}",
                [counterexample_item(item, stems[item], records[item], earlier) for item in stems],
            )


def _is_due(method: NamedCertifier, model: ModelState) -> bool:
    entry = model.entry
    has_its_base = method.certifier.builds_on in (None, *entry.certificates)
    return method in model.plan.certifiers and has_its_base and method.name not in entry.uncertified


def _barely_broken(broken: Array, was_correct: Array, count: int) -> Array:
    """Select `count` broken images that are closest to being robust, for the soundness check.

    Images that were correct when clean come first, each at the smallest budget that broke it.
    """
    rows = np.flatnonzero(broken.any(0))
    rows = rows[np.argsort(~was_correct[rows], kind="stable")[:count]]
    selected = np.zeros_like(broken)
    selected[broken[:, rows].argmax(0), rows] = True
    return selected


def _require_no_conflict(method: NamedCertifier, certificates: Certificates) -> None:
    model, conflicts = certificates.model, np.argwhere(certificates.conflicts)
    if len(conflicts):
        budget, row = conflicts[0]
        raise ModelError(
            f"--certify {method.name} proved image {model.clean['index'].iloc[row]} of "
            f"{model.entry.dataset} robust at ε = {model.budgets[budget]:.4g} under "
            f"{model.entry.threat}, and yet {model.entry.model} gets it wrong within that budget. "
            "Either the model computes something other than its exported graph, or this is a fault "
            "of advharness. No certificate of this run can be trusted. The attacks' records are "
            "kept: repeat the command without --certify for their report."
        )
