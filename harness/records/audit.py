"""The audit's rule, which decides which survivors of the short search get the full attack.

The rule is applied separately to each model, threat model and budget. It reads only stored records,
so a resumed run and a cluster make the same decisions. `engine/audit.py` runs what it asks for.

Definitions. The margin of an image is negative while the image is robust, and positive once it is
broken. Let c(x) > 0 be minus the margin of the clean image x, and let m(x, A) be the largest margin
that a set of attacks A has reached on x. The *progress* of A on x is the share of the clean margin
that A has removed:

    progress(x, A) = 1 + m(x, A) / c(x), clipped to [0, 1].

The full attack is a sequence of stages. Let E(s) be the attacks that come before stage s, and let F
be all attacks. The *slack* of stage s is twice the most progress that s and the later stages have
added on any image so far:

    slack(s) = 2 · max over x of [progress(x, F) − progress(x, E(s))].

Procedure.

1. A random sample of n survivors goes through every stage. The n survivors with the most progress
   go through the stages up to our gradient attacks. On a model that is flat near most images, only
   these few show how much a longer search can add, and a random sample would hold hardly any.
2. Any other survivor x enters stage s if it went through the earlier stages and
   progress(x, E(s)) + slack(s) + jump / c(x) ≥ 1. The jump is the discontinuity that the probe
   found in the margin at the decision boundary, and is 0 for a continuous model.
3. If the slack of a stage is at least 1 by itself, margins do not predict which images can be
   broken, and every survivor goes through every stage. The longer search, which is the first stage
   under ℓ∞, is exempt: a large slack there shows only that the short search was too short.
4. Every attacked image can raise a slack, so steps 2 and 3 are repeated until they add no image.

Guarantee. An image is missed at a stage only if it would have gained more progress from there on
than every image of the sample. The sample is random, so each of these n + 1 images is equally
likely to gain the most. The probability of a miss is therefore at most 1 / (n + 1) for each stage,
whatever the model. `analysis/tables/audit.py` turns this into the bound that the report states.

Several budgets. An image that can be broken at one budget can be at all larger ones. If the probe
finds no hint of masking, we assume that the full attack would find that too. The budgets are then
audited from the largest down, and each audit takes only the survivors that are broken at the next
larger budget. An image that is missed at the larger budget may be missed at the smaller one too,
so their bounds add up.

Where an image has several units, such as pixels or objects, no one margin says how near it is to
losing another. Progress is then the share of its right units that the attacks have broken, and any
slack above 0 sends every survivor on. An image is thus missed only if the full attack would break
more of it, but did not on any image of the sample, and the guarantee is the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from harness.records.model_records import ModelRecords
from harness.records.schema import MARGIN, Array

LONGER_SEARCH = 1
"""The number of the stage that repeats the short search with more steps."""
OUR_GRADIENT_STAGE = 2
"""The number of the stage that holds our gradient attacks in full."""
_SAFETY_FACTOR = 2
"""The factor in the slack. The guarantee holds for any factor ≥ 1, and 2 is our choice: a larger
one attacks more images and misses fewer."""


@dataclass
class Audit:
    """The state of one model's audit under one threat model.

    Arrays have the shape budgets × images, and `budget` is a position along their first axis.
    """

    model: ModelRecords
    takes_nearest = True
    """Whether step 1 includes the survivors with the most progress."""

    def due(self, order: Array, size: int) -> Iterator[tuple[str, float, Array]]:
        """Yield each attack and ε that steps 1 to 3 still ask for, with the images to attack.

        Args:
            order: The positions of all images in the records, in a random order.
            size: The sample size n. The sample is the first n `candidates` in `order`.
        """
        budgets = [*enumerate(self.model.budgets)]
        for budget, eps in reversed(budgets) if self.shares_budgets else budgets:
            gets_every_stage = np.zeros(len(order), bool)
            sample = order[self.candidates[budget, order]][:size]
            gets_every_stage[sample] = True  # step 1
            # No later stage has a larger slack than the one after the longer search.
            if self._slack([*self._first_attacks, *self._longer_search], budget) >= 1:
                gets_every_stage[:] = True  # step 3
            is_nearest = self._nearest(order, size * self.takes_nearest, budget)

            enters = self.candidates[budget] & self.unbroken[budget]
            earlier = self._first_attacks
            for stage in self.stages:
                is_chosen = gets_every_stage | self._within_slack(earlier, budget)  # step 2
                if self.model.entry.attacks[stage[0]].audit_stage <= OUR_GRADIENT_STAGE:
                    is_chosen |= is_nearest  # step 1
                enters = enters & is_chosen
                for attack in stage:
                    missing = enters & ~self.model.attacked(attack)[budget]
                    if missing.any():
                        yield attack, eps, order[missing[order]]
                earlier = [*earlier, *stage]

    def _nearest(self, order: Array, size: int, budget: int) -> Array:
        """Return a mask of the `size` candidates on which the first attacks made most progress."""
        rows = order[self.candidates[budget, order]]
        progress = self._progress(self._first_attacks, budget)[rows]
        nearest = rows[np.argsort(-progress, kind="stable")[:size]]
        return np.isin(np.arange(len(order)), nearest)

    def _within_slack(self, earlier: list[str], budget: int) -> Array:
        """Return which images meet the inequality of step 2, where E(s) is `earlier`."""
        progress, slack = self._progress(earlier, budget), self._slack(earlier, budget)
        jump = self.model.entry.diagnosis.jump / self._clean_margin
        return np.asarray(progress + slack + jump >= 1)

    def _slack(self, earlier: list[str], budget: int) -> float:
        gain = self._progress(self._all_attacks, budget) - self._progress(earlier, budget)
        return _SAFETY_FACTOR * float(gain.max())

    def _progress(self, attacks: list[str], budget: int) -> Array:
        margins = [-self._clean_margin, *(self._margins[name][budget] for name in attacks)]
        progress = (1 + np.max(margins, 0) / self._clean_margin).clip(0, 1)
        is_broken = np.any([self._broken[name][budget] for name in attacks], 0)
        return np.where(is_broken, 1.0, progress)

    @cached_property
    def stages(self) -> list[list[str]]:
        """The attacks of each stage of the full attack. A run without an audit has no stages."""
        entries = self.model.entry.attacks
        by_stage = groupby(self._full_attack, lambda name: entries[name].audit_stage)
        return [list(names) for _, names in by_stage]

    @cached_property
    def unbroken(self) -> Array:
        """The images that no attack has broken so far."""
        return self._unbroken_by(self._all_attacks)

    @cached_property
    def survivors(self) -> Array:
        """The images that the short search left, except those broken at a smaller budget."""
        survivors = self._unbroken_by(self._first_attacks)
        if self.model.threat.nested:
            survivors[1:] &= self.unbroken[:-1]
        return np.asarray(survivors & (np.array(self.model.budgets) > 0)[:, None])

    @property
    def shares_budgets(self) -> bool:
        return self.model.entry.audit_shares_budgets

    @cached_property
    def candidates(self) -> Array:
        """The survivors, but under a shared audit only those broken at the next larger budget."""
        candidates = self.survivors.copy()
        if self.shares_budgets:
            candidates[:-1] &= ~self.unbroken[1:]
        return candidates

    @cached_property
    def fully_attacked(self) -> Array:
        """The survivors that got the full attack, either to its end or until they were broken."""
        got_every_attack = np.all([self.model.attacked(name) for name in self._full_attack], 0)
        withstood = got_every_attack & self.unbroken
        if self.shares_budgets:  # The full attack at a larger budget counts too.
            withstood = np.logical_or.accumulate(withstood[::-1])[::-1]
        return np.asarray(self.survivors & (withstood | ~self.unbroken))

    def harmed(self, budget: int) -> Array:
        """Return the survivors on which the full attack broke what the first attacks had left."""
        return np.asarray(self.survivors[budget] & ~self.unbroken[budget])

    def left_out(self, budget: int) -> list[int]:
        """Count, for each stage, the unbroken candidates that got only the stages before it."""
        counts = []
        remaining = self.candidates[budget] & self.unbroken[budget]
        for stage in self.stages:
            got_stage = np.all([self.model.attacked(name)[budget] for name in stage], 0)
            counts.append(int((remaining & ~got_stage).sum()))
            remaining = remaining & got_stage
        return counts

    @cached_property
    def _full_attack(self) -> list[str]:
        return [name for name in self.model.attacks if self.model.entry.attacks[name].audit_stage]

    @cached_property
    def _first_attacks(self) -> list[str]:
        """The attacks that ran before the audit, such as the short search."""
        return self.model.earlier_attacks(self._full_attack[0]) or []

    @property
    def _all_attacks(self) -> list[str]:
        return [*self._first_attacks, *self._full_attack]

    @property
    def _longer_search(self) -> list[str]:
        entries = self.model.entry.attacks
        return [name for name in self._full_attack if entries[name].audit_stage == LONGER_SEARCH]

    @cached_property
    def _clean_margin(self) -> Array:
        """The values c(x). The floor avoids dividing by zero for a misclassified image."""
        return np.maximum(-self.model.clean[MARGIN].to_numpy(np.float64), 1e-30)

    @cached_property
    def _margins(self) -> dict[str, Array]:
        return {name: self.model.margins(name) for name in self._all_attacks}

    @cached_property
    def _broken(self) -> dict[str, Array]:
        """The images that each attack broke.

        A random model's verdict is one draw and may be luck, so its margin, which is computed from
        the mean of many draws, decides instead.
        """
        if self.model.entry.is_one_draw:
            return {name: margins > 0 for name, margins in self._margins.items()}
        return {name: self.model.broken_by(name) for name in self._all_attacks}

    def _unbroken_by(self, attacks: list[str]) -> Array:
        model = self.model
        if not model.entry.is_one_draw:
            return np.asarray(model.survivors(attacks) & model.attackable)
        unbroken_when_clean = (model.clean[MARGIN].to_numpy() <= 0) & model.attackable
        unbroken = np.tile(unbroken_when_clean, (len(model.budgets), 1))
        for name in attacks:
            unbroken &= ~self._broken[name]
        return np.logical_and.accumulate(unbroken) if model.threat.nested else unbroken


class UnitAudit(Audit):
    """The audit of a model that has several units in an image."""

    takes_nearest = False

    def harmed(self, budget: int) -> Array:
        first, last = (self._progress(a, budget) for a in (self._first_attacks, self._all_attacks))
        return np.asarray(self.survivors[budget] & (last > first))

    def _within_slack(self, earlier: list[str], budget: int) -> Array:
        return np.full(len(self.model.clean), self._slack(earlier, budget) > 0)

    def _progress(self, attacks: list[str], budget: int) -> Array:
        clean = self.model.clean_correct
        return np.asarray((clean - self.model.left_by(attacks)[budget]) / clean.clip(1))


def audit_of(model: ModelRecords) -> Audit:
    return Audit(model) if model.scoring.has_one_class else UnitAudit(model)
