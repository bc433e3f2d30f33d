"""Running the audit, whose rule is in `records/audit.py`.

This module attacks the images that the rule asks for, until the rule asks for no more.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.core.errors import OutOfTime
from harness.engine.executors.dispatch import Dispatcher, Pending
from harness.engine.items import AttackId, AuditItem
from harness.engine.manifest_entries import attack_entry
from harness.engine.model_state import ModelState
from harness.engine.resume.reuse import StoredWork
from harness.loading.slicing import same_size_slices
from harness.planning.model_plan import PlannedAttack
from harness.records.audit import Audit, audit_of
from harness.records.manifest import AUDIT_SIZE, Manifest
from harness.records.opening import open_records
from harness.records.schema import CLEAN, Array


@dataclass
class AuditRunner:
    stored: StoredWork
    manifest: Manifest
    dispatcher: Dispatcher
    size: int
    """The number of survivors in the sample at each budget. With 0, nothing new is attacked."""

    def run(self, full_attacks: Mapping[ModelState, Sequence[PlannedAttack]], under: str) -> None:
        """Audit each model with its full attack. `under` names the threat model in titles."""
        models = {model.plan: model for model in full_attacks}
        for model, attacks in full_attacks.items():
            self._add_stored(model, attacks)
        while pending := [job for pair in full_attacks.items() for job in self._next_jobs(*pair)]:
            if not self.dispatcher.may_work:
                raise OutOfTime
            names = " and ".join(dict.fromkeys(job.item.name for job in pending))
            count = sum(len(job.item.indices) for job in pending)
            title = f"Audit{under}: {names} on {count:,} {'images' if count > 1 else 'image'}"
            for item, result in self.dispatcher.run(title, pending):
                stem = self.stored.add(item, result)
                models[item.plan].add_file(item.name, stem, self.stored.folder.observed(stem))
            for model in full_attacks:
                self._drop_failed_attacks(model)
        for model in full_attacks:
            audit = self._audit(model)
            left_some_out = audit.stages and (audit.survivors & ~audit.fully_attacked).any()
            model.entry.audit_took_nearest = audit.takes_nearest and bool(audit.stages)
            model.entry.audit_was_cut_short = bool(left_some_out) and self.size < AUDIT_SIZE
            model.entry.audit_size = self.size if model.entry.audit_was_cut_short else AUDIT_SIZE

    def _add_stored(self, model: ModelState, attacks: Sequence[PlannedAttack]) -> None:
        """Enter the attacks in the model's entry, with the records that an earlier run left."""
        loaded, indices = model.plan.loaded, model.plan.protocol.indices
        first_group = loaded.view(loaded.data.test).same_size_groups(indices)[0]
        for planned in attacks:
            item = _audit_item(model, planned, model.plan.sweep.budgets[-1], first_group)
            self._replay(item)
            model.entry.attacks[item.name] = attack_entry(item, model.entry.threat)
            model.revisions[item.name] = self.stored.revision(item)
            for stem in self.stored.usable_in_audit(item):
                model.add_file(item.name, stem, self.stored.folder.observed(stem))
        self._drop_failed_attacks(model)

    def _replay(self, item: AuditItem) -> None:
        """Check a plugin's attack against its replay data, and make that data if there is none."""
        replays = self.stored.replay_attacks([item], self.dispatcher)
        if self.size:
            pending = [Pending(replay, replay.budgets) for replay in replays]
            for replay, result in self.dispatcher.run(f"Trying {item.name}", pending):
                self.stored.add_replay(replay, result)

    def _next_jobs(self, model: ModelState, attacks: Sequence[PlannedAttack]) -> Iterator[Pending]:
        """Yield the jobs of the first attack that is due. Its results may change the later ones."""
        audit = self._audit(model)
        if not (self.size and audit.stages) or model.turned_out_random:
            return
        # The protocol lists the images in a random order, whereas the records are sorted by index.
        # `order` and `rows` are rows of the records, and `positions` refer to the protocol's list.
        indices = model.plan.protocol.indices
        order = np.sort(indices).searchsorted(indices)
        due = next(audit.due(order, self.size), None)
        if due is None:
            return
        name, eps, rows = due
        planned = next(planned for planned in attacks if planned.attack.name == name)
        positions = np.flatnonzero(np.isin(order, rows))
        loaded = model.plan.loaded
        for part in same_size_slices(loaded, loaded.view(loaded.data.test), indices[positions]):
            item = _audit_item(model, planned, eps, positions[part])
            clean_files = model.entry.attacks[CLEAN].files if item.keeps_first_broken else []
            yield Pending(item, item.budgets, clean_files=clean_files)

    def _audit(self, model: ModelState) -> Audit:
        return audit_of(open_records(self.stored.folder, self.manifest, model.entry))

    def _drop_failed_attacks(self, model: ModelState) -> None:
        attacks = model.entry.attacks
        for name in list(attacks):
            if AttackId(model.plan.loaded, model.entry.threat, name) in self.dispatcher.failed:
                del attacks[name], model.revisions[name]
        for attack in attacks.values():
            if attack.after:
                attack.after = [name for name in attack.after if name in attacks]


def _audit_item(
    model: ModelState, planned: PlannedAttack, eps: float, positions: Array
) -> AuditItem:
    plan = model.plan
    return AuditItem(
        plan,
        planned.attack.name,
        planned,
        source=plan.loaded.view(plan.protocol.data.test),
        start=int(positions[0]),
        indices=plan.protocol.indices[positions],
        after=dict(model.revisions),
        eps=eps,
    )
