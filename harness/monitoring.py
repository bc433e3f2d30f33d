"""`harness.robust_accuracy`: the engine of `evaluate`, with its records in memory and no report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Never

from numpy.typing import ArrayLike

from harness.analysis.tables.across_threats import union_correct
from harness.api import FilePath, Names, split_dataset
from harness.config.settings import Settings
from harness.core.errors import InputError, ModelError, suggest
from harness.engine.manifest_entries import new_manifest
from harness.engine.resume.reuse import StoredWork
from harness.engine.run import run_plan
from harness.engine.services import probe_service_again
from harness.loading.adapters.module import MODEL_KINDS, is_model
from harness.loading.early_checks import check_before_training
from harness.loading.groups import DatasetModels, for_each_model
from harness.loading.models import build_models, probe_models
from harness.loading.run_inputs import RunInputs, UserObjects, read_inputs
from harness.planning.plan import make_plan
from harness.records.completeness import gaps
from harness.records.memory import MemoryFolder
from harness.records.model_records import ModelRecords
from harness.records.opening import open_records
from harness.records.schema import WORST_CASE
from harness.runtime.environment import isolated
from harness.runtime.journal import Journal
from harness.runtime.progress import Messenger

_MODEL, _SURROGATE = "model", "surrogate"


def robust_accuracy(
    model: Any,
    data: Any,
    *,
    eps: float | str | None = None,
    norm: Literal["linf", "l2"] | None = None,
    eps_units: Literal["pixel", "normalized"] | None = None,
    threats: Names | None = None,
    attacks: Names | None = None,
    samples: int | None = None,
    surrogate: Any = None,
    draws: int | None = None,
    no_detection: bool = False,
    logits: str | int | None = None,
    classes: FilePath | Sequence[str] | None = None,
    transform: Any = None,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    image_size: int | None = None,
    resize: str | None = None,
    channel_order: Literal["rgb", "bgr"] | None = None,
    layout: Literal["nchw", "nhwc"] | None = None,
    seed: int = 0,
    device: str | None = None,
    batch_size: int | None = None,
    quiet: bool = True,
    **misspelt: Never,
) -> float:
    """Return the share of images that no attack breaks, for use inside a training loop.

    It is the worst case that `evaluate` reports for the same arguments. Nothing is trained and no
    file is written. The attacks work on a copy, so your model and the random generators stay as
    they were. None of the report's warnings are given, so run `evaluate` before you quote a figure.

    Args:
        model: A `torch.nn.Module`, a scikit-learn classifier, or a function from a NumPy batch.
        data: One data set, in any form that `evaluate` takes. Give validation images if the
            result will choose among checkpoints.
        eps: One budget, such as `0.1` or "8/255", for images in [0, 1].
        norm: The norm of `eps`. The default is "linf".
        eps_units: Whether the budget is in pixel values or in standard deviations of the data.
        threats: In place of `eps`, threat models with one budget each, such as "rotation:10". With
            several, an image counts only if it is robust to all of them.
        attacks: Run only these attacks, such as "pgd:steps=10". The default is "standard".
        samples: The number of images. With one `seed`, every call chooses the same ones.
        surrogate: A trained model on which to compute transfer attacks.
        draws: The number of passes that each attack step averages on a random model.
        no_detection: Ignore the model's detection signals, so that attacks can stop early.
        logits: The index or key of the output that holds the logits.
        classes: The model's class names in the order of its outputs, or a file that lists them.
        transform: Your torchvision evaluation transform.
        mean: The mean to subtract from the images, if the model does not normalise them itself.
        std: The standard deviation to divide the images by, after `mean`.
        image_size: The side of the square images that the model takes.
        resize: How image files are brought to that size: "stretch", "crop", or "crop:0.875".
        channel_order: The order of the colour channels that the model expects.
        layout: The order of the axes of image arrays, if their shape does not show it.
        seed: The seed of sampling and attacks.
        device: A device such as "cpu" or "cuda:1". The default is a GPU if there is one.
        batch_size: The number of images in one pass. It is halved if memory runs out.
        quiet: False prints the progress and the notes.
        **misspelt: Any other keyword is refused, with the nearest correct spelling.

    Raises:
        InputError: The input is bad. The message names the cause and the fix.
        ModelError: The model or an attack failed, so that any figure would be too high.

    Examples:
        >>> harness.robust_accuracy(net, (images, labels), eps="8/255", attacks="pgd:steps=10")
    """
    options = dict(locals())  # At this point the only local names are the arguments.
    for name in misspelt:
        raise InputError(f"robust_accuracy has no option '{name}'. {suggest(name, options)}")
    for name in ("model", "data", "transform", "quiet", "misspelt"):
        del options[name]
    modules = {_MODEL: model} | ({} if surrogate is None else {_SURROGATE: surrogate})
    for name, given in modules.items():
        if not is_model(given):
            raise InputError(f"The {name} must be {MODEL_KINDS}. For a name, use evaluate.")
    if data is None:
        raise InputError("robust_accuracy needs data, such as (images, labels).")
    options["models"], options["surrogate"] = _MODEL, _SURROGATE if _SURROGATE in modules else None
    with isolated():
        options["dataset"], images = split_dataset(data)
        journal = Journal(Messenger(quiet))
        objects = UserObjects(modules, images, transform)
        inputs = read_inputs(Settings.read(options), journal, objects)
        _require_one_figure(inputs)
        sources = tuple(replace(source, checks_stated_input=False) for source in inputs.sources)
        records = _attack(replace(inputs, sources=sources), journal)
    correct = union_correct(records) if len(records) > 1 else records[0].correct(WORST_CASE)[0]
    return float(records[0].accuracy(correct))


def _require_one_figure(inputs: RunInputs) -> None:
    sweeps = inputs.protocols[0].sweeps
    if len(inputs.protocols) > 1:
        raise InputError("robust_accuracy gives one figure, so give it one data set.")
    if len(sweeps) > 1 and not all(sweep.threat.adversarial for sweep in sweeps):
        raise InputError("A corruption has no worst case with other threats. Give it alone.")
    if any(asked.wants_defaults or len(asked.budgets) != 1 for asked in inputs.threats):
        raise InputError(
            "robust_accuracy gives one figure, so it needs one budget for each threat, as in "
            "eps='8/255' or threats='l2:0.5'. For several budgets, use evaluate."
        )


def _attack(inputs: RunInputs, journal: Journal) -> list[ModelRecords]:
    """Return the model's complete records under each threat."""
    manifest, folder = new_manifest(inputs, journal), MemoryFolder()
    (group,) = build_models(inputs, journal)
    if any(loaded.built.job for loaded in group.loaded_models):
        raise InputError(
            "The model has a recipe, so evaluate would train it first, and robust_accuracy trains "
            "nothing. Pass the network inside it, or return None from recipe()."
        )
    untrained = group.surrogate if group.surrogate and not _is_trained(group) else None
    groups = [replace(group, surrogate=None) if untrained else group]
    check_before_training(inputs, groups)
    (group,) = for_each_model(probe_models(groups, journal), journal, probe_service_again)
    if untrained and _needs_transfer(inputs, group):
        raise InputError(
            f"evaluate would train {untrained.name} for a transfer attack, and robust_accuracy "
            "trains nothing. Pass a trained model as surrogate=, or data with no training split."
        )
    if not journal.failures:
        plan = make_plan(inputs, [group], journal)
        run_plan(plan, StoredWork(folder, journal.messenger), manifest, journal)
    if missing := gaps(manifest):
        raise ModelError(" ".join(["There is no worst case.", *(gap.message for gap in missing)]))
    records = [open_records(folder, manifest, entry) for entry in manifest.entries]
    if not all(model.has_worst_case for model in records):
        raise InputError("No attack was run, so there is no worst case. Name one in attacks=.")
    # The report warns of this, but a bare 0 would pass for a working model that is not robust.
    if "prediction" in records[0].clean and (records[0].clean["prediction"] < 0).all():
        raise ModelError("The model's outputs are NaN on every image. Has its training diverged?")
    return records


def _is_trained(group: DatasetModels) -> bool:
    return all(loaded.weights.load_cached() for loaded in group.all_models)


def _needs_transfer(inputs: RunInputs, group: DatasetModels) -> bool:
    """Return False if transfer only accompanies the strong attacks, on sound gradients."""
    settings = inputs.settings
    is_named = any(attack.traits.uses("surrogate") for attack in inputs.named_attacks)
    is_sound = all(loaded.diagnosis.has_sound_gradients for loaded in group.loaded_models)
    return is_named or bool(settings.surrogate) or not (settings.runs_standard and is_sound)
