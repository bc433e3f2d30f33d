"""Finding the normalisation of a multi-label model, segmenter or detector that states none.

A classifier's trial, in `input_spec/trial.py`, also tries sizes and crops.
"""

from dataclasses import replace

import numpy as np
from scipy import stats

from harness.core.input_spec import FOUND, InputSpec
from harness.core.scoring import CORRECT, UNITS, Verdicts
from harness.data.splits import Split, shuffled
from harness.loading.input_spec.applying import merged_input_spec, prepare_for_data
from harness.loading.loaded_model import LoadedModel
from harness.loading.slicing import same_size_slices
from harness.loading.sources import ModelSource, TrialReport
from harness.models.hubs.pretrained import Pretrained
from harness.runtime.progress import Messenger

_NORMALISATIONS = {
    "ImageNet's mean and std": InputSpec(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "values from −1 to 1": InputSpec(mean=(0.5,), std=(0.5,)),
    "values from 0 to 255": InputSpec(mean=(0.0,), std=(1 / 255,)),
}
# These values are our choice. A change must remove a clear share of the errors to be made.
_IMAGES = 32
_SIGNIFICANCE = 0.01
_LEAST_SHARE_OF_ERRORS = 0.1


def run_short_trial(loaded: LoadedModel, messenger: Messenger) -> ModelSource:
    """Return the source with a usual normalisation, if that clearly fits better than none."""
    source, bare = loaded.built.source, loaded.built.bare
    assert bare is not None
    is_known = isinstance(bare, Pretrained) or merged_input_spec(bare, source).normalises
    if is_known or getattr(loaded.built.adapter, "knows_normalisation", False):
        return replace(source, trial=TrialReport())
    has_training_images = len(loaded.data.train or ()) >= _IMAGES
    split = loaded.data.train if loaded.data.train and has_training_images else loaded.data.test
    images = f"{min(len(split), _IMAGES)} {'training' if has_training_images else 'test'} images"
    messenger.say(f"Trying usual normalisations for {loaded.name} on {images}")

    plain = _count_units(loaded, source, split)
    best, best_source, choice = plain, source, ""
    for words, spec in _NORMALISATIONS.items():
        if len(spec.mean or ()) > split.shape[0]:
            continue
        tried = replace(source, input_spec=spec.marked(FOUND).over(source.input_spec))
        try:
            counts = _count_units(loaded, tried, split)
        except Exception:  # A model may refuse values outside its range.
            continue
        if counts[CORRECT].sum() > best[CORRECT].sum() and _is_clearly_better(counts, plain):
            best, best_source = counts, tried
            before, after = (c[CORRECT].sum() / c[UNITS].sum() for c in (plain, counts))
            choice = (
                f"On {images}, its {loaded.scoring.measure} is {after:.1%} with {words}, and "
                f"{before:.1%} with values from 0 to 1."
            )
    if choice:
        messenger.say(f"{loaded.name}: {choice}")
    return replace(best_source, trial=TrialReport(choice))


def _count_units(loaded: LoadedModel, source: ModelSource, split: Split) -> Verdicts:
    assert loaded.built.bare is not None
    adapter, _, _ = prepare_for_data(loaded.built.bare, source, loaded.data)
    model = replace(loaded.model, adapter=adapter.to(loaded.device).eval())
    view, chosen, parts = loaded.view(split), shuffled(len(split), 0)[:_IMAGES], []
    for positions in same_size_slices(loaded, view, chosen):
        indices = chosen[positions]
        outputs = model.logits(view.read(indices).to(loaded.device))
        parts.append(model.task.score(outputs, loaded.labels(view, indices).to(loaded.device)))
    return {name: np.concatenate([p[name].tolist() for p in parts]) for name in (CORRECT, UNITS)}


def _is_clearly_better(counts: Verdicts, plain: Verdicts) -> bool:
    gains = counts[CORRECT] - plain[CORRECT]
    test = stats.binomtest(int((gains > 0).sum()), int((gains != 0).sum()), alternative="greater")
    errors = (plain[UNITS] - plain[CORRECT]).sum()
    return bool(test.pvalue < _SIGNIFICANCE and gains.sum() >= _LEAST_SHARE_OF_ERRORS * errors)
