"""Plans which attacks each model faces under each threat, in what order, and on which images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.core.errors import short_list
from harness.core.traits import Kind
from harness.loading.access import misses_an_attack, notes_on_unsupported_attacks, supports_attack
from harness.loading.early_checks import require_known_signals
from harness.loading.groups import DatasetModels, Groups
from harness.loading.loaded_model import LoadedModel
from harness.loading.run_inputs import RunInputs
from harness.planning.certifier_choice import certifiers_for
from harness.planning.model_plan import ModelPlan, PlannedAttack, PlannedStage
from harness.planning.query_shares import share_queries
from harness.protocol.attacks import NamedAttack
from harness.protocol.data_protocol import Sweep
from harness.protocol.presets import SHORT_SEARCH, Stage
from harness.runtime.journal import Journal


@dataclass(frozen=True)
class Plan:
    inputs: RunInputs
    groups: tuple[DatasetModels, ...]
    models: tuple[ModelPlan, ...]


def make_plan(inputs: RunInputs, groups: Groups, journal: Journal) -> Plan:
    require_known_signals(inputs, groups)
    models = [
        plan
        for group in groups
        for loaded in group.loaded_models
        for plan in plan_model(inputs, group, loaded)
    ]
    for model in one_plan_per_model(models):
        journal.note(*_notes_on_unused_options(inputs, model.loaded))
    uncovered = [
        threat.name
        for threat in (asked.threat for asked in inputs.threats if asked.threat.adversarial)
        if not any(method.certifier.covers(threat) for method in inputs.certifiers)
    ]
    if uncovered and inputs.certifiers:
        journal.note(f"No method of this run's --certify works under {short_list(uncovered)}.")
    return Plan(inputs, tuple(groups), tuple(models))


def one_plan_per_model(plans: Sequence[ModelPlan]) -> list[ModelPlan]:
    """Return one plan for each model, for work that is the same under every threat."""
    return [plan for plan in plans if plan.sweep is plan.protocol.sweeps[0]]


def _notes_on_unused_options(inputs: RunInputs, loaded: LoadedModel) -> Iterator[str]:
    settings = inputs.settings
    yield from notes_on_unsupported_attacks(inputs, loaded)
    if settings.max_queries and not loaded.is_black_box:
        yield f"{loaded.name} offers gradients, so --max-queries does not apply to it."
    if settings.draws and not loaded.diagnosis.random:
        yield f"The outputs of {loaded.name} do not look random, so it needs no --draws."
    for attack in inputs.named_attacks:
        if attack.traits.uses("signals") and not loaded.signals:
            yield f"{attack.name} was not run on {loaded.name}, which has no signals in use."
        if attack.traits.uses("inner-scores") and not loaded.diagnosis.inner_views:
            yield f"{attack.name} was not run on {loaded.name}, which hides no other gradients."
        if settings.full_budget and attack.traits.stops_at_boundary:
            yield f"{attack.name} stops at the decision boundary, even with --full-budget."
    for attack in inputs.requested_attacks:
        if settings.target is not None and not attack.is_built_in:
            yield f"{attack.name} aims at the target only if it reads task.goal."


def plan_model(inputs: RunInputs, group: DatasetModels, loaded: LoadedModel) -> list[ModelPlan]:
    """Return the model's plan under each threat."""
    return share_queries([_plan(inputs, group, loaded, sweep) for sweep in group.protocol.sweeps])


def _plan(inputs: RunInputs, group: DatasetModels, loaded: LoadedModel, sweep: Sweep) -> ModelPlan:
    stages: list[PlannedStage] = []
    named = {attack.name for attack in inputs.named_attacks}
    # A black box gets further attacks only in place of others, since each query may cost money.
    gets_more = not loaded.is_black_box or misses_an_attack(inputs, loaded, sweep.threat)
    for stage in inputs.stages[sweep.threat.name]:
        will_run: bool | None = True  # None means that the results of the attacks will decide.
        if stage.when:
            will_run = gets_more and stage.when.settled_by_probe(loaded.diagnosis)
        attacks = () if will_run is False else _applicable_attacks(inputs, stage, group, loaded)
        earlier = [step for planned in stages for step in planned.steps]
        steps: list[PlannedAttack] = []
        for attack in attacks:
            is_named = attack.name in named
            is_new = all(step.attack.name != attack.name for step in (*earlier, *steps))
            # A named attack must not wait for a condition, so it is left for its own later stage.
            if is_new and (will_run or not is_named):
                steps.append(_plan_attack(attack, stage, loaded, earlier, is_named=is_named))
        when = None if will_run else stage.when
        stages.append(PlannedStage(tuple(steps), when, bool(stage.audit_stage)))
    methods, refusals = certifiers_for(inputs.certifiers, loaded, sweep.threat)
    return ModelPlan(group, loaded, sweep, tuple(stages), certifiers=methods, uncertified=refusals)


def _plan_attack(
    attack: NamedAttack,
    stage: Stage,
    loaded: LoadedModel,
    earlier: Sequence[PlannedAttack],
    *,
    is_named: bool,
) -> PlannedAttack:
    """Decide which images an attack sees: all, the survivors, or those that the audit chooses."""
    probe = loaded.diagnosis
    feeds_auc = attack.traits.feeds_auc(loaded.past_boundary)
    on_all = PlannedAttack(attack, cumulative=False, feeds_auc=feeds_auc)
    if is_named:
        return on_all
    if stage.on == "all" or not earlier:
        return replace(on_all, may_use_bfloat16=attack.name == SHORT_SEARCH)
    # Broken images must be attacked too for a detector's AUC, for `--full-budget`, and for a random
    # model, whose accuracy falls further the deeper each image lies past the boundary.
    settings = loaded.settings
    needs_all = feeds_auc and (probe.random or settings.full_budget or settings.scores_signals)
    searches = [step for step in earlier if step.attack.traits.kind is Kind.ITERATIVE]
    on_survivors = PlannedAttack(
        attack,
        cumulative=True,
        feeds_auc=feeds_auc,
        after_gradients=bool(searches) and probe.has_sound_gradients,
        audit_stage=stage.audit_stage,
    )
    if stage.audit_stage and loaded.can_be_audited:
        if needs_all and not any(step.feeds_auc for step in searches):
            return on_all
        return replace(on_survivors, feeds_auc=False, may_use_bfloat16=True)
    # One wrong draw of a random model is no reason to leave an image out.
    if needs_all or (probe.random and not loaded.smoothing):
        return on_all
    return on_survivors


def _applicable_attacks(
    inputs: RunInputs, stage: Stage, group: DatasetModels, loaded: LoadedModel
) -> Iterator[NamedAttack]:
    offered = {
        "surrogate": group.surrogate,
        "signals": loaded.signals,
        "inner-scores": loaded.diagnosis.inner_views,
    }
    missing = [need for need, present in offered.items() if not present]
    for attack in (inputs.attacks[text] for text in stage.attacks):
        if not any(map(attack.traits.uses, missing)) and supports_attack(loaded, attack):
            yield attack
            yield from attack.for_each_signal(loaded.signals)
