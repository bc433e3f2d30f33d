"""`verify`: replaying saved images. It needs the model, but not the data, and trains nothing."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from harness.analysis.outcomes import Outcomes, each_model
from harness.core.errors import InputError
from harness.core.info import DatasetInfo
from harness.core.losses import of_class, predicted
from harness.core.registry import plain
from harness.core.storage import cache_folder, file_digest
from harness.core.target import Target
from harness.core.threat import Threat
from harness.records.folder import RunFolder
from harness.records.manifest import Manifest
from harness.run.environment import choose_device
from harness.run.plugins import load_plugins
from harness.run.settings import Settings, split_assignment
from harness.run.work import judge, within
from harness.subjects.building import Source, build_adapter, named_source
from harness.subjects.diagnosis import DRAWS, first_contact
from harness.training.cache import state_hash


def replay(folder: RunFolder, given: Settings) -> Iterator[tuple[bool, str]]:
    """Whether each model's weights, and each attack's images, bear out the records."""
    manifest = folder.finished_manifest()
    if not manifest.adversarial:
        raise InputError(f"{folder.path} has no saved images. Run it with --save-adversarial.")
    recorded = Settings.read(manifest.settings)
    inside = [p for p in recorded.plugin if Path(p).resolve().is_relative_to(folder.path.resolve())]
    if inside and not given.plugin:
        raise InputError(
            f"The run brings its own code, {inside[0]}. Read it, then pass it to --plugin."
        )
    for problem in load_plugins(given.plugin or recorded.plugin):
        yield False, problem
    offline = given.downloads_off
    texts = given.models or recorded.models or manifest.models
    sources = {source.name: source for source in (named_source(text, offline) for text in texts)}
    if unknown := sources.keys() - set(manifest.models):
        raise InputError(
            f"The run has no model '{unknown.pop()}'. It has: {', '.join(manifest.models)}."
        )
    files = {
        plain(name): file for name, file in map(split_assignment, recorded.weights + given.weights)
    }
    for model in each_model(folder):
        entry = model.entry
        if entry.model not in sources:
            continue
        cached = cache_folder() / Path(entry.weights_file).name if entry.weights_file else None
        if (weights := files.get(plain(entry.model), cached)) and not weights.is_file():
            raise InputError(
                f"The weights {weights} are missing. Pass --weights {entry.model}=FILE."
            )
        target = _target(replace(sources[entry.model], weights=weights), model, manifest, given)
        title = f"{entry.model} on {entry.dataset}"
        if state_hash(target.adapter.state_dict()) != entry.weights_hash:
            yield False, f"{title}: these weights are not the ones that the run used."
            continue
        for attack in model.attacks:
            stems = entry.attacks[attack].files
            faults = [f for stem in stems for f in _faults(model, stem, target, manifest, given)]
            count = len(model.records(attack))
            fine = f"{count:,} images are within budget and give the recorded predictions."
            yield not faults, f"{title}, {attack}: {' '.join(faults[:3]) or fine}"


def _target(source: Source, model: Outcomes, manifest: Manifest, given: Settings) -> Target:
    data, seen = model.dataset, model.entry.diagnosis
    shape = (data.shape[0], data.shape[1], data.shape[2])
    names = tuple(data.class_names)
    info = DatasetInfo(data.name, shape, len(names), tuple(data.mean), tuple(data.std), names)
    adapter = build_adapter(source, info, manifest.seed)[0]
    size = adapter.framing.size if adapter.framing else shape[1:]
    grey = torch.full((2, shape[0], *size), 0.5, device=choose_device(given.device))
    target = first_contact(
        adapter, grey, given.batch_size or manifest.settings.get("batch_size")
    ).target
    return replace(target, output=seen.output, draws=DRAWS if seen.random else 1)  # type: ignore[arg-type]


def _faults(
    model: Outcomes, stem: str, target: Target, manifest: Manifest, given: Settings
) -> Iterator[str]:
    path, device = model.folder.adversarial(stem), choose_device(given.device)
    if not path.is_file() or file_digest(path) != manifest.adversarial.get(stem):
        yield f"{path.name} is missing, or was changed after the run."
        return
    scale = tuple(model.dataset.std) if manifest.eps_units == "normalized" else (1.0,)
    threat, records = (
        Threat(manifest.norm, scale),
        model.folder.read([stem]).set_index(["eps", "index"]),
    )
    with np.load(path) as file:
        saved = dict(file)
    if len(records) != len(saved["eps"]) * len(saved["index"]):
        yield f"{path.name} does not hold an image for every record."
    clean = torch.from_numpy(saved["clean"]).to(device)
    for eps, array in zip(saved["eps"].tolist(), saved["images"], strict=True):
        images = torch.from_numpy(array).to(device)
        if not (
            within(threat.size(images - clean), eps, threat).all()
            and 0 <= array.min() <= array.max() <= 1
        ):
            yield f"{path.name} holds images that are over budget or out of range."
        logits = judge(target, images, manifest.seed, bool(model.entry.signals)).logits.cpu()
        expected = torch.tensor(records.loc[eps]["prediction"].loc[saved["index"]].to_numpy())
        # Another machine may round a tie the other way.
        top = logits.amax(1)
        tied = (top - of_class(logits, expected.clamp_min(0)) <= 1e-6 * top.abs()) & (expected >= 0)
        if wrong := int(((predicted(logits) != expected) & ~tied).sum()):
            yield f"{wrong} images of {path.name} give another prediction than the recorded one."
