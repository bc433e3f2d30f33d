"""Running a plan's stages on a fixed set of images: the clean pass, the attacks, the certifiers.

Each work item is skipped if it is stored, and is otherwise run and stored at once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, product

from harness.core.errors import ModelError, OutOfTime
from harness.core.registry import without_options
from harness.core.storage import file_digest
from harness.engine.audit import AuditRunner
from harness.engine.certification import CertificationRunner
from harness.engine.executors.dispatch import Dispatcher, Pending
from harness.engine.items import AttackId, Item, attack_items, unattacked_items
from harness.engine.manifest_entries import attack_entry, model_entry
from harness.engine.model_state import ModelState
from harness.engine.resume.reuse import StoredWork
from harness.loading.loaded_model import LoadedModel
from harness.planning.model_plan import ModelPlan, PlannedAttack, PlannedStage
from harness.planning.plan import Plan, one_plan_per_model, plan_model
from harness.records.manifest import Manifest, ModelEntry
from harness.records.opening import open_records
from harness.records.schema import CALIBRATION, CLEAN, NO_THREAT
from harness.records.thresholds import calibrate


@dataclass
class StageRunner:
    plan: Plan
    stored: StoredWork
    manifest: Manifest
    dispatcher: Dispatcher
    audit_size: int
    _states: dict[LoadedModel, dict[str, ModelState]] = field(default_factory=dict)
    """The state of each model under each threat model."""

    def __post_init__(self) -> None:
        self.folder, self.journal = self.stored.folder, self.dispatcher.journal

    @property
    def current_plans(self) -> list[ModelPlan]:
        """The models' plans, including the new ones of models that turned out to be random."""
        return [model.plan for model in self._all_states()] or list(self.plan.models)

    def run(self, *, has_all_images: bool = True) -> None:
        """Run the plan and list its records in the manifest.

        Args:
            has_all_images: False if the plan covers only the first images of the run. The records
                of the other images then stay in the folder.
        """
        self.stored.replay_clean_passes(self.plan.models, self.dispatcher)
        plans: Sequence[ModelPlan] = self.plan.models
        while plans:
            self._run_attacks(plans)
            plans = self._replan_random_models(plans)
        models = [model for model in self._all_states() if self._has_clean_records(model)]
        inputs = self.plan.inputs
        certification = CertificationRunner(
            self.stored, self.manifest, self.dispatcher, inputs.settings, self._run_items
        )
        for method in inputs.certifiers:
            certification.run(method, models)
        self._finish(models, has_all_images=has_all_images)

    def _run_attacks(self, plans: Sequence[ModelPlan]) -> None:
        models = [ModelState(plan, model_entry(plan)) for plan in plans]
        self._states |= {plan.loaded: {} for plan in plans}
        for model in models:
            self._states[model.plan.loaded][model.entry.threat] = model
        clean = [item for plan in one_plan_per_model(plans) for item in unattacked_items(plan)]
        self._run_items("Clean images", clean)
        for threat in self.manifest.threats:
            self._run_stages([model for model in models if model.entry.threat == threat], threat)

    def _run_stages(self, models: Sequence[ModelState], threat: str) -> None:
        """Run each stage of one threat model on all models, before the next stage begins."""
        audit = AuditRunner(self.stored, self.manifest, self.dispatcher, self.audit_size)
        first_title = "Attacks" if self.manifest.threats[threat].adversarial else "Images"
        is_first = True
        by_stage = zip(*(model.plan.stages for model in models), strict=True)
        # The audit takes all its stages at once, since a later one can send images to earlier ones.
        for _, consecutive in groupby(by_stage, lambda stages: stages[0].is_in_full_attack):
            audited: dict[ModelState, list[PlannedAttack]] = {}
            for stages in consecutive:
                items: list[Item] = []
                for model, stage in zip(models, stages, strict=True):
                    for planned in stage.steps if self._is_due(model, stage) else ():
                        if model.plan.is_audited(planned):
                            audited.setdefault(model, []).append(planned)
                        else:
                            items += self._items(model, planned)
                names = " and ".join(dict.fromkeys(without_options(item.name) for item in items))
                title = first_title if is_first else f"Further attacks ({names})"
                # In this order, a slice's images and surrogate gradient serve every model in turn.
                items.sort(key=lambda item: (item.plan.protocol.name, item.start))
                self._run_items(title + self._under(threat), items)
                is_first = is_first and not items
            audit.run(audited, self._under(threat))

    def _replan_random_models(self, plans: Sequence[ModelPlan]) -> list[ModelPlan]:
        """Return new plans, which average over draws, for the models that turned out random."""
        new_plans = []
        for plan in one_plan_per_model(plans):
            if self._turned_out_random(plan.loaded):
                plan.loaded.fit_and_probe(plan.protocol.threats, random=True)
                self.stored.save_model_outputs(plan.loaded, random=True)
                new_plans += plan_model(self.plan.inputs, plan.group, plan.loaded)
        return new_plans

    def _is_due(self, model: ModelState, stage: PlannedStage) -> bool:
        """Return whether the stage should run, and print the reason if it is a conditional one."""
        loaded = model.plan.loaded
        if not (stage.steps and self._has_clean_records(model)) or self._turned_out_random(loaded):
            return False
        # Later stages build on a failed one, so a service's queries would be paid for twice.
        if loaded.may_be_a_service and any(a.loaded == loaded for a in self.dispatcher.failed):
            return False
        if stage.when is None:
            return True
        if not stage.when.holds(open_records(self.folder, self.manifest, model.entry)):
            return False
        reason = stage.when.reason.format(model=model.entry.model)
        added = " and ".join(planned.attack.name for planned in stage.steps)
        under = self._under(model.entry.threat)
        message = f"On {model.entry.dataset}{under}, {reason}, so the run adds {added}."
        self.journal.messenger.say(message)
        return True

    def _items(self, model: ModelState, planned: PlannedAttack) -> Iterator[Item]:
        entry, thresholds = model.entry, {}
        if planned.attack.traits.uses("signals") and CALIBRATION in entry.attacks:
            records = self.folder.read(entry.attacks[CALIBRATION].files)
            found = calibrate(records, entry.signals).thresholds
            thresholds = {name: found[name] for name in entry.signals if math.isfinite(found[name])}
        return attack_items(model.plan, planned, thresholds, dict(model.revisions))

    def _run_items(self, title: str, items: list[Item]) -> None:
        for item, result in self.dispatcher.run(title, self._pending(title, items)):
            if item.is_replay:
                self.stored.add_replay(item, result)
            else:
                self._add_files(item, [self.stored.add(item, result)])
        first_slices = [item for item in items if item.start == 0]
        for item in first_slices:
            for model in self._served_by(item):
                if item.attack_id in self.dispatcher.failed:
                    model.entry.attacks.pop(item.name, None)
                elif item.planned:
                    model.revisions[item.name] = self.stored.revision(item)

    def _pending(self, title: str, items: list[Item]) -> list[Pending]:
        """Add the items' stored records to the models' entries, and return the remaining work."""
        unconfirmed = self.stored.replay_attacks(items, self.dispatcher)
        replays = {replay.attack_id: replay for replay in unconfirmed}
        pending, reused = [], 0
        for item in items:
            stems, missing_budgets = self.stored.usable(item)
            self._add_files(item, stems)
            if replay := replays.pop(item.attack_id, None):
                pending.append(Pending(replay, replay.budgets))
            if not missing_budgets:
                reused += 1
                continue
            files = self._served_by(item)[0].files
            earlier = () if item.after is None else (CLEAN, *item.after, item.name)
            earlier_files = [stem for name in earlier for stem in files.get((name, item.start), [])]
            clean_files = files[CLEAN, item.start] if item.keeps_first_broken else []
            pending.append(Pending(item, missing_budgets, earlier_files, clean_files))
        if pending and not self.dispatcher.may_work:
            raise OutOfTime
        if reused:
            self.journal.messenger.say(f"{title}: {reused} of {len(items)} work items are stored")
        return pending

    def _add_files(self, item: Item, stems: Sequence[str]) -> None:
        for model, stem in product(self._served_by(item), stems):
            model.entry.attacks.setdefault(item.name, attack_entry(item, model.entry.threat))
            model.add_file(item.name, stem, self.folder.observed(stem))
            model.files.setdefault((item.name, item.start), []).append(stem)

    def _finish(self, models: Sequence[ModelState], *, has_all_images: bool) -> None:
        entries = [self._completed_entry(model) for model in models]
        used = {stem for entry in entries for stem in entry.files}
        audit_was_cut_short = any(entry.audit_was_cut_short for entry in entries)
        # After a failure or a partial run, unused records and logs may serve the next attempt.
        if has_all_images and not (audit_was_cut_short or self.journal.failures):
            if stale := set(self.folder.stems()) - used:
                self.folder.set_aside(stale)
                self.journal.messenger.say(
                    f"{len(stale)} outdated record files were moved to superseded/."
                )
            self.folder.drop_query_logs()
        saved = {stem: self.folder.adversarial(stem) for stem in sorted(used)}
        self.manifest.adversarial = {
            stem: file_digest(path) for stem, path in saved.items() if path.exists()
        }
        self.manifest.entries = entries

    def _completed_entry(self, model: ModelState) -> ModelEntry:
        plan, entry, inputs = model.plan, model.entry, self.plan.inputs
        for attack in inputs.requested_under(plan.threat):
            if attack.traits.uses("surrogate") and plan.group.surrogate_failed:
                attack_id = AttackId(plan.loaded, entry.threat, attack.name)
                self.dispatcher.fail(attack_id, ModelError("its surrogate failed."))
        entry.not_applied = [
            attack.name
            for attack in inputs.requested_attacks
            if attack.name not in entry.attacks
            and AttackId(plan.loaded, entry.threat, attack.name) not in self.dispatcher.failed
        ]
        # The manifest must not depend on the order in which the items finished.
        order = [*sorted(plan.protocol.unattacked), *model.revisions]
        entry.attacks = {name: entry.attacks[name] for name in order if name in entry.attacks}
        for listed in entry.attacks.values():
            listed.files.sort()
        states = self._states[plan.loaded].values()
        if any(state.entry.observed.batch_dependent for state in states):
            entry.diagnosis = replace(entry.diagnosis, batch_dependent=True)
        return entry

    def _all_states(self) -> list[ModelState]:
        return [model for by_threat in self._states.values() for model in by_threat.values()]

    def _served_by(self, item: Item) -> list[ModelState]:
        """Return the states that the item's records belong to. Clean records belong to all."""
        by_threat = self._states[item.loaded]
        return [by_threat[item.plan.threat.name]] if item.planned else list(by_threat.values())

    def _has_clean_records(self, model: ModelState) -> bool:
        return AttackId(model.plan.loaded, NO_THREAT, CLEAN) not in self.dispatcher.failed

    def _turned_out_random(self, loaded: LoadedModel) -> bool:
        return any(model.turned_out_random for model in self._states[loaded].values())

    def _under(self, threat: str) -> str:
        return f" under {threat}" if self.journal.names_threats else ""
