"""The budget search: a short attack on a few images, before `standard` starts.

The search shows at which budgets each model breaks, and adds budgets if the defaults miss that
range. It also predicts the number of survivors, for the estimate of the run's time.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from harness.core.attack import AttackTask
from harness.core.errors import InputError
from harness.core.losses import predicted
from harness.core.registry import ATTACKS
from harness.core.threat import Ball
from harness.loading.groups import DatasetModels, Groups
from harness.loading.loaded_model import LoadedModel
from harness.loading.run_inputs import RunInputs
from harness.protocol.attacks import make_attack
from harness.protocol.data_protocol import Protocol, Sweep
from harness.protocol.presets import budget_search_attacks
from harness.records.manifest import Manifest
from harness.runtime.crashes import catch_crash
from harness.runtime.environment import seed_everything

# The constants below are our choice, and come from no paper or measurement. They decide which
# budgets are added to a run.
_IMAGES = 32
"""The search attacks this many images. More would place the budgets better, and start later."""
_MAX_STEPS = 10
"""A default budget is halved or doubled at most this often, which is a factor of 1,024."""
_TOO_FEW_ROBUST = 0.1
"""If less than this share is robust at the smallest default budget, that budget is halved."""
_ROBUST_AFTER_HALVING = 0.25
"""Halving stops once this share is robust, which leaves room for the full attack to break more."""
_ROBUST_AFTER_DOUBLING = 0.5
"""Doubling stops once no more than this share is robust, so the budgets reach the median image."""


def reuse_found_budgets(inputs: RunInputs, earlier: Manifest) -> RunInputs:
    """Return the inputs with the budgets that an earlier run found, and closed to any others."""
    found = {(data.name, data.threat): data.found_budgets for data in earlier.datasets}

    def resumed(protocol: Protocol, sweep: Sweep) -> Sweep:
        key = protocol.name, sweep.threat.name
        if not sweep.may_add_budgets or key not in found:
            return sweep
        return replace(sweep.with_budgets(found[key]), may_add_budgets=False)

    protocols = (
        replace(protocol, sweeps=tuple(resumed(protocol, sweep) for sweep in protocol.sweeps))
        for protocol in inputs.protocols
    )
    return replace(inputs, protocols=tuple(protocols))


def search_budgets(inputs: RunInputs, groups: Groups) -> Groups:
    """Return the groups with the budgets that their models need. The models must be probed."""
    if not inputs.settings.runs_standard:
        return groups
    # The report does not name the attacks of this search, so no plugin may replace them.
    with ATTACKS.unshadowed():
        return [_search_group(group) for group in groups]


def _search_group(group: DatasetModels) -> DatasetModels:
    protocol = group.protocol
    sweeps = []
    accuracies = {}
    for sweep in protocol.sweeps:
        models = [loaded for loaded in group.loaded_models if _can_search(loaded, sweep)]
        searches = [_BudgetSearch(loaded, protocol, sweep) for loaded in models]
        # An early checkpoint may be near chance, and would add budgets that suit no later one.
        deciding = [s for s in searches if not s.loaded.built.source.is_earlier_checkpoint]
        for search in deciding if sweep.may_add_budgets else ():
            with suppress(Exception):  # The attacks will meet the same error, and report it.
                found = search.smaller_budgets()
                # The union of several threats is taken at their largest budgets, so those stay.
                if len(protocol.sweeps) == 1:
                    found += search.larger_budgets()
                sweep = sweep.with_budgets(found)
        for search in searches:
            if not search.loaded.is_black_box:
                with suppress(Exception):
                    for eps in sweep.budgets:
                        key = search.loaded.name, sweep.threat.name, eps
                        accuracies[key] = search.accuracy(eps)
        sweeps.append(sweep)
    protocol = replace(protocol, sweeps=tuple(sweeps))
    return replace(group, protocol=protocol, budget_search_accuracy=accuracies)


def _can_search(loaded: LoadedModel, sweep: Sweep) -> bool:
    if loaded.settings.universal or not loaded.scoring.has_one_class:
        return False
    is_plain = loaded.settings.target is None and not loaded.smoothing
    attacks = budget_search_attacks(loaded.diagnosis, sweep.threat)
    fits = all(make_attack(name).fits(sweep.threat) for name in attacks)
    # Under `--max-queries`, all of a black box's queries are kept for the attacks.
    return is_plain and fits and sweep.threat.nested and loaded.model.query_cap is None


@dataclass
class _BudgetSearch:
    """The search for one model under one threat model."""

    loaded: LoadedModel
    protocol: Protocol
    sweep: Sweep
    _correct: dict[float, Tensor] = field(default_factory=dict)
    """For each budget tried, this holds whether each image is still classified correctly."""

    def smaller_budgets(self) -> list[float]:
        """If almost every image breaks at the smallest budget, halve it until enough are robust."""
        eps = self.sweep.budgets[0]
        if not isinstance(self.sweep.threat, Ball) or self._robust(eps) >= _TOO_FEW_ROBUST:
            return []
        tried = []
        for _ in range(_MAX_STEPS):
            eps /= 2
            tried.append(eps)
            if self._robust(eps) >= _ROBUST_AFTER_HALVING:
                return [budget for budget in tried if self._robust(budget) > 0]
        return []

    def larger_budgets(self) -> list[float]:
        """If no image breaks at the largest budget, double it until half of them do."""
        eps = self.sweep.budgets[-1]
        if not isinstance(self.sweep.threat, Ball) or self._robust(eps) < 1:
            return []
        diameter = self.sweep.threat.diameter(self.loaded.probe_images()[0])
        tried = []
        for _ in range(_MAX_STEPS):
            if not (self._robust(eps) > _ROBUST_AFTER_DOUBLING and eps < diameter):
                break
            eps = min(2 * eps, diameter)
            try:
                self.sweep.threat.check_budget(eps, self.protocol.data.info)
            except InputError:
                break
            tried.append(eps)
        return [budget for budget in tried if self._robust(budget) < 1]

    def accuracy(self, eps: float) -> float:
        return self._correct_at(eps).float().mean().item()

    def _robust(self, eps: float) -> float:
        """Return the robust share of the images that are correct when clean, or NaN if none is."""
        return self._correct_at(eps)[self._correct_at(0)].float().mean().item()

    def _correct_at(self, eps: float) -> Tensor:
        if eps not in self._correct:
            names = self.loaded.name, self.protocol.name
            self._correct[eps] = catch_crash(names, partial(self._attack, eps))
        return self._correct[eps]

    def _attack(self, eps: float) -> Tensor:
        loaded, model, threat = self.loaded, self.loaded.model, self.sweep.threat
        indices = self.protocol.indices[:_IMAGES]
        view = loaded.view(self.protocol.data.test)
        images = view.read(indices).to(loaded.device)
        labels = loaded.labels(view, indices).to(loaded.device)
        seed_everything(loaded.settings.seed)
        if not eps:
            return predicted(model.logits(images)) == labels
        correct = self._correct_at(0).clone()
        for budget, correct_there in self._correct.items():
            if budget < eps:
                correct &= correct_there
        for name in budget_search_attacks(loaded.diagnosis, threat):
            rows = correct.nonzero()[:, 0]
            if not len(rows):
                break
            row_indices = indices[rows.cpu().numpy()]
            task = AttackTask(model, images[rows], labels[rows], threat, row_indices)
            (proposal,) = make_attack(name).attack.sweep(task, [eps])
            attacked = threat.realize(images[rows], proposal.images, eps).images
            correct[rows] = predicted(model.logits(attacked)) == labels[rows]
        return correct
