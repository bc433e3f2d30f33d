"""The input trial, which finds the preprocessing that a model was trained with.

Each option, such as the size or the normalisation, has a few usual values. The trial is a
coordinate descent: it changes one option at a time while the loss on some labelled images falls.
It then keeps only the changes that fit clearly better than the default does.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.config.settings import flag
from harness.core.errors import InputError
from harness.core.inference.frozen_model import FrozenModel
from harness.core.info import Framing
from harness.core.input_spec import FOUND, InputSpec, as_text
from harness.core.outputs import as_logits, output_kind
from harness.data.images.image_files import FileSplit
from harness.data.splits import Indices, Split, shuffled
from harness.loading.input_spec.applying import apply_input_spec, choose_framing
from harness.loading.input_spec.candidates import TrialOption, trial_options
from harness.loading.input_spec.class_order import require_class_order
from harness.loading.input_spec.goodness_of_fit import Fit
from harness.loading.loaded_model import LoadedModel
from harness.loading.sources import ModelSource, TrialReport
from harness.runtime.environment import isolated, seed_everything
from harness.runtime.progress import Messenger

# All these values are our choice, and none comes from a paper.
_IMAGES = 300
"""The most labelled images. More would tell closer candidates apart, and take longer."""
_ENOUGH_TRAINING_IMAGES = 100
"""With fewer training images, the trial adds test images, which may bias the clean accuracy."""
_SCREENING_IMAGES = 48
"""The images on which every candidate is screened. With fewer, the best one is missed more."""
_FINALISTS = 3
"""The most candidates for one option that go on from the screening to all images."""
_MOST_ROUNDS = 3
"""The most passes over all options. A further pass helps only where the options interact."""
_SIGNIFICANCE_OF_A_STEP = 0.05
"""The search follows a gain at this level. Whether the gain is kept is tested more strictly."""
_SIGNIFICANCE_OF_A_RARE_NORMALISATION = 0.01
"""A rarer normalisation is chosen over a more usual one only at this stricter level."""

Changes = dict[TrialOption, InputSpec]
"""The value of each option that differs from the model's present preprocessing."""


def needs_trial(loaded: LoadedModel) -> bool:
    """Return False for a model that is trained here, or whose queries are capped or cost money."""
    source = loaded.built.source
    is_known = source.is_built_in or loaded.built.job is not None
    is_costly = loaded.may_be_a_service or loaded.model.query_cap is not None
    return source.trial is None and not (is_known or is_costly)


def run_trial(loaded: LoadedModel, messenger: Messenger) -> ModelSource:
    """Return the model's source with the input spec that the trial finds, and with its report."""
    source = loaded.built.source
    trial = _Trial(loaded)
    options = trial.options()
    unstated = [option for option in options if not option.is_stated]
    if unstated:
        messenger.say(f"Trying usual inputs for {loaded.name} on {trial.images_in_words}")
    with isolated():
        default_fit = trial.fit({})
        if default_fit is None:  # The run will meet the same error, and report it.
            return replace(source, trial=TrialReport())
        found = trial.search(unstated, {})
        found_fit = trial.fit(found) or default_fit
        # Wrong preprocessing may have won only because it makes up for a wrong class order.
        for fit in (found_fit, default_fit):
            require_class_order(loaded, trial.labels, fit.predictions, found_fit.correct)
        may_improve = not found_fit.correct.all() and len(unstated) < len(options)
        is_checked = may_improve and source.checks_stated_input
        better = trial.search(options, found) if is_checked else found
        report = TrialReport(_describe_choice(trial, unstated, found), _warn(trial, found, better))
        # The candidates share one network, and each sets the activation of its fine-tuned head.
        # Applying the chosen candidate last leaves the right activation in place.
        trial.apply(found)
    if report.choice:
        messenger.say(f"{loaded.name}: {report.choice}")
    return replace(
        source, input_spec=_as_spec(found).marked(FOUND).over(source.input_spec), trial=report
    )


class _Sample(NamedTuple):
    """The trial's images from one split."""

    name: str
    split: Split
    indices: Indices


class _Trial:
    """The search, with a cache of the fit of every input spec that it has tried."""

    def __init__(self, loaded: LoadedModel) -> None:
        assert loaded.built.bare is not None
        self.loaded = loaded
        self.bare = loaded.built.bare
        self.samples: list[_Sample] = []
        self.size = 0
        for name, split in (("training", loaded.data.train), ("test", loaded.data.test)):
            if split and self.size < _ENOUGH_TRAINING_IMAGES:
                indices = shuffled(len(split), 0)[: _IMAGES - self.size]
                indices = indices[[_is_readable(split, index) for index in indices]]
                if len(indices):
                    self.samples.append(_Sample(name, split, indices))
                    self.size += len(indices)
        self._fits: dict[tuple[InputSpec, int], Fit | None] = {}
        self._last_read: tuple[Framing | None, Tensor] | None = None

    @property
    def images_in_words(self) -> str:
        counts = (f"{len(sample.indices)} {sample.name}" for sample in self.samples)
        return " and ".join(counts) + " images"

    @property
    def labels(self) -> Indices:
        """The images' classes, as the data numbers them."""
        return np.concatenate([split.labels[indices] for _, split, indices in self.samples])

    def options(self) -> list[TrialOption]:
        headers = [
            header
            for _, split, indices in self.samples
            if isinstance(split, FileSplit)
            for header in split.headers(indices)
        ]
        return trial_options(self.bare, self.loaded.built.source, self.loaded.data.info, headers)

    def accuracy_in_words(self, changes: Changes) -> str:
        fit = self.fit(changes)
        return f"{fit.accuracy if fit else 0:.1%}"

    def search(self, options: Sequence[TrialOption], start: Changes) -> Changes:
        """Return changes that fit clearly better than `start`, or else `start`."""
        best = start
        for _ in range(_MOST_ROUNDS):
            before = best
            for option in options:
                best = self._step(best, option)
            if best == before:
                break
        all_tests = sum(len(option.candidates) for option in options)
        if not self._beats(best, start, all_tests):
            return start
        # One real gain may have carried other changes along, so each must also hold on its own.
        for topic in dict.fromkeys(option.topic for option in reversed(options)):
            undone = {option: value for option, value in best.items() if option.topic != topic}
            undone |= {option: value for option, value in start.items() if option.topic == topic}
            tests = sum(len(option.candidates) for option in options if option.topic == topic)
            if not self._beats(best, undone, tests) and self._beats(undone, start, all_tests):
                best = undone
        return self._prefer_usual_normalisation(best, start)

    def _step(self, present: Changes, option: TrialOption) -> Changes:
        """Screen one option's candidates on a few images, and try the best ones on all."""
        screen = partial(self._loss, count=_SCREENING_IMAGES)
        variants = [present | {option: value} for value in option.candidates]
        # A variant with exactly the present loss is the present preprocessing under another name.
        variants = [variant for variant in variants if screen(variant) != screen(present)]
        variants.sort(key=screen)
        leading = variants[:_FINALISTS]
        finalists = [variant for variant in leading if screen(variant) < screen(present)]
        best = min([present, *(finalists or variants[:1])], key=self._loss)
        before, after = self.fit(present), self.fit(best)
        # The first step must be significant, since noise could lead away from the default for good.
        has_left_default = any(changed.topic == option.topic for changed in present)
        is_gain = before and after and after.p_of_lower_loss(before) < _SIGNIFICANCE_OF_A_STEP
        is_better_crop = _differ_only_in_crop(best, present) and self._beats(best, present, 1)
        return best if has_left_default or is_gain or is_better_crop else present

    def _prefer_usual_normalisation(self, best: Changes, start: Changes) -> Changes:
        """Take the most usual normalisation that fits about as well, as several lie close."""
        for option, value in best.items():
            if not value.normalises or value == start.get(option):
                continue
            for candidate in option.candidates:
                usual = best | {option: candidate}
                fit, other = self.fit(best), self.fit(usual)
                p = fit.p_of_lower_loss(other) if fit and other else 0
                if p > _SIGNIFICANCE_OF_A_RARE_NORMALISATION and not self._beats(best, usual, 1):
                    return usual
        return best

    def _beats(self, one: Changes, other: Changes, tests: int) -> bool:
        """Return whether `one` fits clearly better, after correcting for this many tests."""
        first, second = self.fit(one), self.fit(other)
        if one == other or first is None or second is None:
            return first is not None and second is None
        by_margins = _differ_only_in_crop(one, other)
        return first.is_clearly_better_than(second, tests, by_margins=by_margins)

    def _loss(self, changes: Changes, count: int = _IMAGES) -> float:
        fit = self.fit(changes, count)
        return fit.loss if fit else np.inf

    def fit(self, changes: Changes, count: int = _IMAGES) -> Fit | None:
        """Return the fit on the first `count` images, or None if the model fails on them."""
        count = min(count, self.size)
        if (key := (_as_spec(changes), count)) not in self._fits:
            try:
                self._fits[key] = self._measure(changes, count)
            except Exception:
                self._fits[key] = None
        return self._fits[key]

    def apply(self, changes: Changes) -> tuple[FrozenModel, Framing | None]:
        """Return the model and the framing of its image files under these changes."""
        loaded, built = self.loaded, self.loaded.built
        changed, stated = _as_spec(changes), built.source.input_spec
        if changed.image_size or changed.resize:
            stated = stated.without(["framing"])
        source = replace(built.source, input_spec=changed.over(stated))
        adapter, spec = apply_input_spec(self.bare, source, loaded.data.info)
        adapter._logits_path = built.adapter._logits_path
        model = replace(loaded.model, adapter=adapter.to(loaded.device).eval())
        return model, choose_framing(adapter, spec, loaded.data.test.framing)

    def _measure(self, changes: Changes, count: int) -> Fit:
        model, framing = self.apply(changes)
        images = self._read(framing, count).to(self.loaded.device)
        labels = [self.loaded.labels(split, indices) for _, split, indices in self.samples]
        seed_everything(0)
        scores = model.scores(images).cpu()
        return Fit.measure(as_logits(scores, output_kind(scores)), torch.cat(labels)[:count])

    def _read(self, framing: Framing | None, count: int) -> Tensor:
        """Read the first `count` images, and keep them for the next candidate of this framing."""
        last = self._last_read
        if last is None or last[0] != framing or len(last[1]) < count:
            parts, left = [], count
            for _, split, indices in self.samples:
                if left > 0:
                    parts.append((split.framed(framing) if framing else split).read(indices[:left]))
                    left -= len(indices)
            last = self._last_read = framing, torch.cat(parts)
        return last[1][:count]


def _describe_choice(trial: _Trial, unstated: Sequence[TrialOption], found: Changes) -> str:
    if not unstated:
        return ""
    topics = ", ".join(dict.fromkeys(option.topic for option in unstated))
    opening = f"The usual values for its {topics} were tried on {trial.images_in_words}"
    if not found:
        return f"{opening}, and none did clearly better than the default."
    return (
        f"{opening}. The best choice was {_as_flags(found)}, with an accuracy of "
        f"{trial.accuracy_in_words(found)}, against {trial.accuracy_in_words({})} for the default."
    )


def _warn(trial: _Trial, found: Changes, better: Changes) -> str:
    """Return a warning if a stated value fits clearly worse than a usual one."""
    if not any(option.is_stated for option in better):
        return ""
    warning = (
        f"With the preprocessing of this run, it gets {trial.accuracy_in_words(found)} of "
        f"{trial.images_in_words} right. With {_as_flags(better)} it gets "
        f"{trial.accuracy_in_words(better)}, which fits clearly better."
    )
    fit, better_fit = trial.fit(found), trial.fit(better)
    if fit and better_fit and better_fit.accuracy <= fit.accuracy:
        warning += " That is judged by the loss, with all classes weighted equally."
    spec = _as_spec(better)
    if spec.mean == (0,) and spec.std == (1,):
        warning += " It may normalise its images itself."
    return warning


def _as_flags(changes: Changes) -> str:
    parts = _as_spec(changes).parts.items()
    return " ".join(f"{flag(part)} {as_text(value)}" for part, value in parts)


def _as_spec(changes: Changes) -> InputSpec:
    return reduce(InputSpec.over, changes.values(), InputSpec())


def _differ_only_in_crop(one: Changes, other: Changes) -> bool:
    return _as_spec(one).without(["resize"]) == _as_spec(other).without(["resize"])


def _is_readable(split: Split, index: int) -> bool:
    """Check one image. The trial skips a damaged file, which the run itself may never need."""
    try:
        split.check(np.array([index]))
    except InputError:
        return False
    return True
