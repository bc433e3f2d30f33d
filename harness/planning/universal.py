"""Fitting the perturbations of `--universal`, which come before the engine applies them."""

import io
import math
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from harness import __version__
from harness.core.attack import AttackTask
from harness.core.errors import ModelError
from harness.core.storage import digest, write_bytes
from harness.data.splits import array_hash
from harness.loading.slicing import same_size_slices
from harness.planning.model_plan import ModelPlan, PlannedStage
from harness.planning.plan import Plan
from harness.records.folder import RunFolder, to_npz
from harness.records.manifest import UniversalEntry
from harness.runtime.environment import seed_everything
from harness.runtime.journal import Journal
from harness.training.universal import Perturbation, Universal, images_in_a_step

_SHARE_OF_THE_TIME_LIMIT = 0.5
"""Fitting may take this share of the time that is left. Scoring takes one pass for each image."""


def fit_universal(plan: Plan, folder: RunFolder, journal: Journal) -> Plan:
    """Return the plan with each model's own fitted attack. A model that fails is left out."""
    settings, seconds = plan.inputs.settings, math.inf
    if not (settings.universal and plan.models):
        return plan
    if settings.time_limit:
        left = max(journal.started + settings.time_limit - time.time(), 1)
        seconds = _SHARE_OF_THE_TIME_LIMIT * left / sum(len(m.sweep.budgets) for m in plan.models)
    fitted: list[ModelPlan] = []

    def add(model: ModelPlan) -> None:
        fitted.append(_Fitting(model, folder, journal, seconds).fitted_plan())

    for model in plan.models:
        journal.attempt(model.loaded.name, model.protocol.name, partial(add, model))
    return replace(plan, models=tuple(fitted))


class _Fitting:
    """The fitting for one model on one data set. `seconds` is the time for each budget."""

    def __init__(
        self, plan: ModelPlan, folder: RunFolder, journal: Journal, seconds: float
    ) -> None:
        self.plan, self.folder, self.journal, self.seconds = plan, folder, journal, seconds
        self.loaded = plan.loaded
        (self.step,) = plan.steps
        assert isinstance(self.step.attack.attack, Universal)
        assert plan.protocol.fitting
        self.attack, self.images = self.step.attack.attack, plan.protocol.fitting
        self.view = self.loaded.view(self.images.split)
        self.shape = tuple(map(max, self.view.shape, self.loaded.image_shape))

    def fitted_plan(self) -> ModelPlan:
        if self.loaded.diagnosis.gradients_mislead:
            raise ModelError(
                "its gradients are missing or mislead, so a universal perturbation would prove "
                "nothing. Without --universal, a classifier gets attacks that need no gradient."
            )
        perturbations, entries = {}, []
        for eps in filter(None, self.plan.sweep.budgets):
            path = self._path(eps)
            perturbations[eps], steps = self._stored(path) or self._fit(eps, path)
            file = path.with_suffix(".png").relative_to(self.folder.path).as_posix()
            place = perturbations[eps].place
            entries.append(UniversalEntry(eps, file, len(self.images.indices), steps, place))
            if steps < self.attack.steps:
                self.journal.note(
                    f"The time limit cut short the fitting of {self.loaded.name}'s universal "
                    "perturbation, so a longer one may do more harm."
                )
        contents = [(array_hash(p.values.numpy()), p.place) for p in perturbations.values()]
        named = replace(
            self.step.attack,
            attack=self.attack.with_fitted(perturbations),
            identity=digest(self.step.attack.identity, contents),
        )
        stage = PlannedStage((replace(self.step, attack=named),), None)
        return replace(self.plan, stages=(stage,), universal=tuple(entries))

    def _path(self, eps: float) -> Path:
        """Return a file whose name holds a hash of all that decides the perturbation."""
        loaded, settings = self.loaded, self.loaded.settings
        key = digest(
            __version__,
            (loaded.fingerprint, loaded.revision, settings.seed, settings.target),
            (self.view.fingerprint, array_hash(self.images.indices), self.shape),
            (self.step.attack.identity, self.plan.sweep.threat_identity, eps),
            (self.plan.protocol.units, loaded.data.info.std, loaded.model.draws),
        )
        words = f"{loaded.name[-40:]}-{self.plan.threat.name}-{eps:.4g}"
        name = re.sub(r"[^A-Za-z0-9-]+", "_", words)
        return self.folder.path / "universal" / f"{name}-{key[:8]}.npz"

    def _stored(self, path: Path) -> tuple[Perturbation, int] | None:
        """Return an earlier fit, unless it was cut short and this run has no time limit."""
        try:
            with np.load(path) as file:
                values, place, steps = file["values"], file["place"].tolist(), int(file["steps"])
        except Exception:  # A missing or damaged file is merely made again.
            return None
        is_enough = steps >= self.attack.steps or math.isfinite(self.seconds)
        if self.loaded.settings.fresh or not (is_enough and path.with_suffix(".png").exists()):
            return None
        return Perturbation(torch.from_numpy(values), tuple(place) or None), steps

    def _fit(self, eps: float, path: Path) -> tuple[Perturbation, int]:
        title = f"Fitting a universal perturbation for {self.loaded.name} at ε = {eps:.4g}"
        with self.journal.messenger.progress(title, self.attack.steps) as update:

            def batches(step: int) -> Iterator[AttackTask[Any]]:
                update(step, f"step {step + 1}")
                return self._tasks(step)

            seed_everything(self.loaded.settings.seed)
            blank = torch.zeros(self.shape, device=self.loaded.device)
            fitted, steps = self.attack.fit(batches, blank, self.plan.threat, eps, self.seconds)
        fitted = replace(fitted, values=fitted.values.cpu())
        arrays = {"values": fitted.values, "place": fitted.place or (), "steps": steps}
        write_bytes(path.with_suffix(".png"), _as_png(fitted))
        write_bytes(path, to_npz({name: np.asarray(value) for name, value in arrays.items()}))
        return fitted, steps

    def _tasks(self, step: int) -> Iterator[AttackTask[Any]]:
        loaded, pool = self.loaded, self.images.indices
        random = np.random.default_rng([loaded.settings.seed, step])
        chosen = random.choice(pool, min(images_in_a_step(self.shape), len(pool)), replace=False)
        for positions in same_size_slices(loaded, self.view, chosen):
            indices = chosen[positions]
            targets = loaded.targets(self.view, indices)
            yield AttackTask(
                loaded.model,
                self.view.read(indices).to(loaded.device),
                loaded.labels(self.view, indices).to(loaded.device),
                self.plan.threat,
                indices,
                targets=None if targets is None else torch.from_numpy(targets).to(loaded.device),
            )


def _as_png(perturbation: Perturbation) -> bytes:
    """Draw a patch as it is, and any other perturbation stretched to fill 0 to 1 around grey."""
    values = perturbation.values.numpy()
    if perturbation.place is None:
        values = 0.5 + 0.5 * values / (np.abs(values).max() or 1)
    levels = (values * 255).round().astype(np.uint8)
    picture = Image.fromarray(levels[:3].transpose(1, 2, 0) if len(levels) >= 3 else levels[0])
    file = io.BytesIO()
    picture.save(file, "png")
    return file.getvalue()
