"""The `verify` command, which checks a run's saved images against its records.

It needs the model but not the data set, and it trains nothing.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from harness.config.settings import Settings, split_assignment, stored_surrogates, values_by_name
from harness.core.errors import InputError, describe, short_list
from harness.core.inference.frozen_model import FrozenModel
from harness.core.inference.repeatability import DRAWS
from harness.core.info import DatasetInfo
from harness.core.input_spec import PARTS
from harness.core.losses import of_class, predicted
from harness.core.registry import canonical_name
from harness.core.storage import file_digest
from harness.core.threat import Ball, Threat
from harness.engine.worker.judge import judge, make_legal, max_softmax_score
from harness.loading.building import build_adapter
from harness.loading.checkpoints.series import Series
from harness.loading.input_spec.discovery import discover_interface
from harness.loading.model_options import stated_input_specs, weights_files
from harness.loading.sources import ModelSource, named_source
from harness.protocol.threats import asked_threats, in_units_of
from harness.records import saved_images
from harness.records.completeness import gaps
from harness.records.folder import RunFolder
from harness.records.hardening import WEIGHTS_FILE
from harness.records.manifest import Manifest, ModelEntry
from harness.records.model_records import ModelRecords, group_by_model
from harness.records.opening import open_all_records
from harness.records.schema import CARRIED, MAX_SOFTMAX, signal_column
from harness.runtime.crashes import catch_crash
from harness.runtime.environment import choose_device
from harness.runtime.plugins import load_plugins
from harness.toolkit import PixelSet
from harness.training import cache
from harness.verification.smoothing import Smoothing

# These allowances for another device or kernel are our choice.
_CONFIDENCE_ROUNDING = 0.01
"""The top probability may move by this much."""
_ROUNDING = 1e-4
"""A pixel may move by this much, and a logit by this share of the largest logit."""

Check = tuple[bool, str]
"""Whether a check passed, and its message."""


def verify(folder: RunFolder, given: Settings) -> Iterator[Check]:
    """Check that each model's weights and each attack's images agree with the records."""
    manifest = folder.finished_manifest()
    if not manifest.adversarial:
        raise InputError(f"{folder.path} has no saved images. Run it with --save-adversarial.")
    # The run's own plugins are not loaded, since it may be someone else's and may name any code.
    for problem in load_plugins(given.plugin):
        yield False, problem
    try:
        yield from _verify_run(folder, manifest, given)
        if manifest.has_paper_run:
            paper = folder.paper_run
            for passed, message in _verify_run(paper, paper.finished_manifest(), given):
                yield passed, f"{paper.path.name}/: {message}"
    except InputError as error:
        if given.plugin or not (plugins := manifest.settings.get("plugin")):
            raise
        raise InputError(
            f"{folder.path} was made with --plugin {short_list(plugins)}, which verify does not "
            "import unasked. If you trust that code, give verify the same option. Without it, "
            f"verify stopped at this: {error}"
        ) from error


def _verify_run(folder: RunFolder, manifest: Manifest, given: Settings) -> Iterator[Check]:
    recorded = Settings.read(manifest.settings)
    never_found = {gap.model for gap in gaps(manifest) if not gap.dataset}
    texts = given.models or recorded.models or manifest.models
    found = [named_source(text, given.downloads_off) for text in texts if text not in never_found]
    sources = {source.name: source for source in found}
    chosen = [*sources, *given.models, *(c for s in sources for c in manifest.series.get(s, ()))]
    for gap in gaps(manifest):
        if not given.models or manifest.without_seed(gap.model) in chosen:
            yield False, gap.message
    if unknown := sources.keys() - {*manifest.models, *manifest.series}:
        raise InputError(
            f"The run has no model '{unknown.pop()}'. It has: {', '.join(manifest.models)}."
        )
    sources = _configure_sources(sources, folder, manifest, recorded, given)
    threats = {asked.threat.name: asked.threat for asked in asked_threats(recorded)}
    for models in group_by_model(open_all_records(folder)):
        entry = models[0].entry
        name = manifest.without_seed(entry.smoothing.of if entry.smoothing else entry.model)
        if name not in sources:
            continue
        base = _entry(manifest, name, entry.dataset)
        # A zero-shot model is made from its class names, whose file may be gone by now.
        has_names = recorded.classes and sources[name].hub
        source = replace(
            sources[name],
            weights=_weights_file(sources[name], entry),
            logits_place=base.logits_place,
            class_names=tuple(base.class_names) if has_names else None,
            prompts=recorded.prompt,
        )
        checks: list[Check] = []
        title = f"{entry.model} on {entry.dataset}"
        remaining = _verify_model(source, models, threats, manifest, given)
        try:
            catch_crash((title,), partial(checks.extend, remaining))
        except InputError:
            raise
        except Exception as error:
            checks.append((False, f": it failed: {describe(error)}"))
        yield from ((passed, title + message) for passed, message in checks)


def _configure_sources(
    sources: Mapping[str, ModelSource],
    folder: RunFolder,
    manifest: Manifest,
    recorded: Settings,
    given: Settings,
) -> dict[str, ModelSource]:
    """Give the models the run's input specs and weights files, unless `--weights` moves those."""
    all_names = [*manifest.models, *manifest.series, *stored_surrogates(manifest.settings)]
    files = {canonical_name(name): file for name, file in map(split_assignment, recorded.weights)}
    moved = weights_files(given.weights, list(sources.values()), all_names)
    # A pattern may match other files by now, so a series takes those that the run has recorded.
    by_checkpoint = {n: Path(f) for series in manifest.series.values() for n, f in series.items()}
    for name, weights in moved.items():
        by_checkpoint |= weights.files if isinstance(weights, Series) else {name: weights}
    files |= {canonical_name(name): file for name, file in by_checkpoint.items()}
    named = [text.rpartition("=")[0] for part in PARTS for text in getattr(recorded, part)]
    stated = stated_input_specs(recorded, (), [*filter(None, named), *manifest.models, *sources])
    keys = values_by_name("weights_key", given.weights_key or recorded.weights_key, all_names)
    configured = {}
    for name, source in sources.items():
        for model in manifest.series.get(name, [name]):
            file = files.get(canonical_name(model))
            key = keys.get(name) if file else None
            configured[model] = replace(
                source, name=model, weights=file, weights_key=key, input_spec=stated[name]
            )
    if (hardening := manifest.hardening) and hardening.model in configured:
        # A run folder may have been moved, with the weights that harden wrote into it.
        file = folder.path / WEIGHTS_FILE
        file = file if file.is_file() else Path(recorded.hardened or file)
        configured[hardening.hardened] = configured[hardening.model].hardened_by(file)
    return configured


def _weights_file(source: ModelSource, entry: ModelEntry) -> Path | None:
    file = source.weights
    if file is None and entry.weights_file:
        file = cache.find(entry.weights_file, entry.weights_hash) or Path(entry.weights_file)
    if file and not file.is_file():
        raise InputError(f"The weights {file} are missing. Pass --weights {source.name}=FILE.")
    return file


def _entry(manifest: Manifest, model: str, dataset: str) -> ModelEntry:
    return next(e for e in manifest.entries if (e.model, e.dataset) == (model, dataset))


def _verify_model(
    source: ModelSource,
    models: Sequence[ModelRecords],
    threats: Mapping[str, Threat],
    manifest: Manifest,
    given: Settings,
) -> Iterator[Check]:
    """Yield a check for each attack under each threat model. Messages follow the model's name."""
    frozen = _rebuild_model(source, models[0], manifest, given)
    if cache.state_hash(frozen.adapter.state_dict()) != models[0].entry.weights_hash:
        yield False, ": these weights are not the ones that the run used."
        return
    for model in models:
        threat = threats[model.entry.threat]
        if manifest.eps_units == "normalized":
            threat = in_units_of(threat, tuple(model.dataset.std))
        checker = _FileChecker(model, threat, frozen, manifest, choose_device(given.device))
        under = f" under {threat.name}" if len(threats) > 1 else ""
        for attack in model.attacks:
            model.records(attack)  # Opening the records refuses files that are inconsistent.
            count = int(model.attacked(attack).sum())
            faults = [f for stem in model.entry.attacks[attack].files for f in checker.faults(stem)]
            success = f"{count:,} images are within budget and give the recorded predictions."
            yield not faults, f", {attack}{under}: {' '.join(faults[:3]) or success}"


def _rebuild_model(
    source: ModelSource, model: ModelRecords, manifest: Manifest, given: Settings
) -> FrozenModel:
    data, entry = model.dataset, model.entry
    channels, height, width = data.shape
    names = tuple(data.class_names)
    info = DatasetInfo(
        data.name, (channels, height, width), len(names), tuple(data.mean), tuple(data.std), names
    )
    adapter = build_adapter(source, info, manifest.seed)[0]
    size = adapter.framing.size if adapter.framing else (height, width)
    shape = entry.shape or (channels, *size)
    grey = torch.full((2, *shape), 0.5, device=choose_device(given.device))
    batch_size = given.batch_size or manifest.settings.get("batch_size")
    frozen = discover_interface(source.name, adapter, grey, batch_size).model
    if noise := entry.smoothing:
        base = _entry(manifest, noise.of, data.name)
        frozen.output = base.diagnosis.output  # type: ignore[assignment]
        smoothed = Smoothing(noise.sigma, clip=noise.clip).wrap(frozen)
        frozen = discover_interface(entry.model, smoothed, grey, batch_size).model
    draws = manifest.settings.get("draws", DRAWS) if entry.diagnosis.random else 1
    return replace(frozen, output=entry.diagnosis.output, draws=draws)  # type: ignore[arg-type]


@dataclass
class _FileChecker:
    """Checks the files of saved images of one model under one threat model."""

    model: ModelRecords
    threat: Threat
    frozen: FrozenModel
    manifest: Manifest
    device: torch.device

    def faults(self, stem: str) -> Iterator[str]:
        path = self.model.folder.adversarial(stem)
        if not path.is_file() or file_digest(path) != self.manifest.adversarial.get(stem):
            yield f"{path.name} is missing, or was changed after the run."
            return
        records = self.model.folder.read([stem]).set_index("index")
        with np.load(path) as file:
            budgets, indices = file["eps"].tolist(), file["index"]
            clean = torch.from_numpy(file["clean"])
            names = map(saved_images.proposals_name, range(len(budgets)))
            proposals = [torch.from_numpy(file[name]) if name in file else None for name in names]
        if len(records) != len(budgets) * len(indices):
            yield f"{path.name} does not hold an image for every record."
            return

        differ = f"images of {path.name} give another prediction than the recorded one."
        recorded = self.model.clean.set_index("index").loc[indices]
        if count := self._count_mismatches(clean, recorded, torch.arange(len(indices))):
            yield f"{count} clean {differ}"
        saved = map(torch.from_numpy, saved_images.read_by_budget(path))
        for eps, images, proposal in zip(budgets, saved, proposals, strict=True):
            recorded = records[records["eps"] == eps].loc[indices]
            # A carried row is a copy of another attack's, and that attack's file holds its image.
            carried = recorded[CARRIED] if CARRIED in recorded else np.zeros(len(indices), bool)
            rows = torch.from_numpy(np.flatnonzero(~carried))
            if not len(rows):
                continue
            if not self._is_legal(clean[rows], images[rows], proposal, eps):
                yield f"{path.name} holds images that are over budget or out of range."
            if count := self._count_mismatches(images, recorded, rows):
                yield f"{count} {differ}"

    def _is_legal(self, clean: Tensor, images: Tensor, proposal: Tensor | None, eps: float) -> bool:
        threat = self.threat
        if isinstance(threat, Ball | PixelSet):
            return not make_legal(threat, clean, images, eps).repaired.any()
        expected = clean if proposal is None else make_legal(threat, clean, proposal, eps).images
        is_as_proposed = (images - expected).abs().flatten(1).amax(1) <= _ROUNDING
        # Under --target, the images of the target class are left as they are.
        is_clean = (images - clean).abs().flatten(1).amax(1) <= _ROUNDING
        return bool((is_as_proposed | (is_clean & threat.adversarial)).all())

    def _count_mismatches(self, images: Tensor, recorded: pd.DataFrame, rows: Tensor) -> int:
        """Count the rows whose class, apart from ties, or whose confidence is not as recorded."""
        entry = self.model.entry
        logits = judge(
            self.frozen,
            images.to(self.device),
            indices=recorded.index.to_numpy() if entry.is_one_draw else None,
            seed=self.manifest.seed,
            with_signals=bool(entry.signals),
            rows=rows.to(self.device),
        ).logits.cpu()
        recorded = recorded.iloc[rows.numpy()]
        expected = torch.tensor(recorded["prediction"].to_numpy())
        tolerance = _ROUNDING * (1 + logits.amax(1).abs())
        is_tied = logits.amax(1) - of_class(logits, expected.clamp_min(0)) <= tolerance
        same_class = (predicted(logits) == expected) | (is_tied & (expected >= 0))
        recorded_score = torch.tensor(recorded[signal_column(MAX_SOFTMAX)].to_numpy())
        change = (max_softmax_score(logits) - recorded_score).abs()
        return int((~same_class | (change > _CONFIDENCE_ROUNDING + tolerance)).sum())
