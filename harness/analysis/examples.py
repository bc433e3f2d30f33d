"""Reads the few example images that a run keeps for its report.

A work item's example file holds two kinds. The *random* examples are the same images at up to five
budgets. The *first broken* ones are those that the attack broke at the smallest budgets.
"""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.analysis.tables.per_image import attacks_on_all_images, most_informative_first
from harness.records.model_records import ModelRecords
from harness.records.schema import CLEAN, FIRST_BROKEN_PREFIX, MAX_SOFTMAX, Array, signal_column


@dataclass(frozen=True)
class Examples:
    """The random examples at one budget. They are the judged images, stored in half precision."""

    indices: Array
    images: Array
    reconstructions: Array | None


@dataclass(frozen=True, eq=False)
class ExamplePair:
    """One image before and after an attack."""

    model: ModelRecords
    attack: str
    eps: float
    index: int
    prediction: int
    max_softmax_score: float
    """One minus the probability of the prediction on the attacked image."""
    clean: Array
    perturbation: Array
    reconstructions: tuple[Array, ...] = ()
    """The model's reconstructions of the clean and of the attacked image, if it makes any."""

    @property
    def attacked(self) -> Array:
        return self.clean + self.perturbation

    @cached_property
    def row(self) -> int:
        """The image's position in the model's records."""
        return int(self.model.clean["index"].searchsorted(self.index))

    @cached_property
    def is_broken(self) -> bool:
        """True if the attacked image meets the attacker's goal and the clean image does not."""
        clean_predictions = self.model.clean["prediction"].to_numpy()
        before = self.model.meets_goal(clean_predictions)
        after = self.model.meets_goal(np.full_like(clean_predictions, self.prediction))
        return bool(after[self.row] and not before[self.row])


def load_examples(model: ModelRecords, attack: str) -> dict[float, Examples]:
    """Return an attack's random examples by budget, in rising order."""
    by_budget = {}
    for file in _example_files(model, attack):
        reconstructions = file.get("reconstructions")
        for position, eps in enumerate(file["eps"].tolist() if "eps" in file else []):
            by_budget[eps] = Examples(
                file["index"],
                file["images"][position].astype(float),
                None if reconstructions is None else reconstructions[position].astype(float),
            )
    return dict(sorted(by_budget.items()))


def random_pairs(model: ModelRecords) -> Iterator[ExamplePair]:
    """Yield the random examples of the most informative attack that ran on all images."""
    attack = next(iter(attacks_on_all_images(model)), None)
    clean = load_examples(model, CLEAN).get(0.0)
    if attack is None or clean is None:
        return
    for eps, attacked in load_examples(model, attack).items():
        records = model.at_budget(attack, eps).set_index("index").loc[attacked.indices]
        verdicts = records[["prediction", signal_column(MAX_SOFTMAX)]].itertuples()
        decoded = [e.reconstructions for e in (clean, attacked) if e.reconstructions is not None]
        for i, (index, prediction, score) in enumerate(verdicts):
            images = clean.images[i], attacked.images[i] - clean.images[i]
            reconstructions = tuple(batch[i] for batch in decoded)
            yield ExamplePair(
                model, attack, eps, index, prediction, score, *images, reconstructions
            )


def first_broken_pairs(model: ModelRecords) -> Iterator[ExamplePair]:
    """Yield the first broken examples of every work item that has any, attack by attack."""
    for attack in most_informative_first(model):
        for file in _example_files(model, attack):
            if FIRST_BROKEN_PREFIX + "eps" not in file:
                continue
            # The files store the max-softmax score under the key "doubt".
            scalars = ("eps", "index", "prediction", "doubt")
            columns = [file[FIRST_BROKEN_PREFIX + key].tolist() for key in scalars]
            columns += [file[FIRST_BROKEN_PREFIX + k].astype(float) for k in ("clean", "change")]
            for fields in zip(*columns, strict=True):
                yield ExamplePair(model, attack, *fields)


def _example_files(model: ModelRecords, attack: str) -> Iterator[dict[str, Array]]:
    for stem in model.entry.attacks[attack].files:
        try:
            with np.load(model.folder.examples(stem)) as file:
                arrays = dict(file)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            continue  # Not every work item has examples, and a report can do without them.
        yield arrays
