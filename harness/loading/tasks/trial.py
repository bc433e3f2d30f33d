"""Finding the normalisation of a multi-label model, segmenter or detector that states none.

A classifier's trial, in `input_spec/trial.py`, also tries sizes and crops.
"""

from dataclasses import replace

import numpy as np
import scipy

from harness.core.inference.pass_counts import Tally
from harness.core.input_spec import FOUND, InputSpec
from harness.core.scoring import Verdicts
from harness.core.tensors import to_numpy
from harness.data.splits import Split, shuffled
from harness.loading.input_spec.applying import merged_input_spec, prepare_for_data
from harness.loading.loaded_model import LoadedModel
from harness.loading.slicing import same_size_slices
from harness.loading.sources import ModelSource, TrialReport
from harness.models.hubs.pretrained import Pretrained
from harness.records.schema import Array
from harness.runtime.progress import Messenger

_NORMALISATIONS = {
    "ImageNet's mean and std": InputSpec(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "values from −1 to 1": InputSpec(mean=(0.5,), std=(0.5,)),
    "values from 0 to 255": InputSpec(mean=(0.0,), std=(1 / 255,)),
}
# These values are our choice. A change must remove a clear share of the errors, and move the
# task's metric as clearly, to be made.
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

    scoring, classes = loaded.scoring, [i for i in loaded.classes.outputs.tolist() if i >= 0]
    metric, title = next(iter(scoring.metric_names.items()))
    plain = _verdicts(loaded, source, split)
    before = best = scoring.metrics(plain, classes)[metric]
    best_source, choice = source, ""
    for words, spec in _NORMALISATIONS.items():
        if len(spec.mean or ()) > split.shape[0]:
            continue
        tried = replace(source, input_spec=spec.marked(FOUND).over(source.input_spec))
        try:
            verdicts = _verdicts(loaded, tried, split)
        except Exception:  # A model may refuse values outside its range.
            continue
        # Fewer errors alone could come from calling every pixel background, which mIoU shows.
        after = scoring.metrics(verdicts, classes)[metric]
        has_fewer_errors = _are_clearly_fewer(scoring.errors(verdicts), scoring.errors(plain))
        is_better = after > max(best, before + _LEAST_SHARE_OF_ERRORS * min(before, 1 - before))
        if is_better and has_fewer_errors and not scoring.why_degenerate(verdicts):
            best, best_source = after, tried
            choice = (
                f"On {images}, its {title} is {after:.1%} with {words}, and {before:.1%} with "
                "values from 0 to 1."
            )
    if choice:
        messenger.say(f"{loaded.name}: {choice}")
    return replace(best_source, trial=TrialReport(choice))


def _verdicts(loaded: LoadedModel, source: ModelSource, split: Split) -> Verdicts:
    assert loaded.built.bare is not None
    adapter, _, _ = prepare_for_data(loaded.built.bare, source, loaded.data)
    model = replace(loaded.model, adapter=adapter.to(loaded.device).eval(), tally=Tally())
    view, chosen, parts = loaded.view(split), shuffled(len(split), 0)[:_IMAGES], []
    for positions in same_size_slices(loaded, view, chosen):
        indices = chosen[positions]
        outputs = model.logits(view.read(indices).to(loaded.device))
        parts.append(model.task.score(outputs, loaded.labels(view, indices).to(loaded.device)))
    return {name: np.concatenate([to_numpy(part[name]) for part in parts]) for name in parts[0]}


def _are_clearly_fewer(errors: Array, before: Array) -> bool:
    gains = before - errors
    if gains.sum() <= _LEAST_SHARE_OF_ERRORS * before.sum():
        return False
    test = scipy.stats.binomtest(
        int((gains > 0).sum()), int((gains != 0).sum()), alternative="greater"
    )
    return bool(test.pvalue < _SIGNIFICANCE)
