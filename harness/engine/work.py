"""Doing one work item: the attack proposes, and this checks, judges and records."""

import io
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from harness.core.adapter import Prediction
from harness.core.attack import Attack, AttackTask, Proposal
from harness.core.errors import ModelError
from harness.core.frozen_model import FrozenModel
from harness.core.info import DatasetInfo
from harness.core.losses import predicted, rivals
from harness.core.repeatability import generator_states
from harness.core.tally import Tally
from harness.core.threat import Threat, pick
from harness.data.splits import Indices
from harness.engine.watching import observe
from harness.records import saved_images
from harness.records.evidence import Evidence
from harness.records.manifest import Observed
from harness.records.schema import INPUT_ENERGY, MAX_SOFTMAX, OBSERVED, signal_column
from harness.runtime.environment import seed_everything
from harness.subjects.behaviour import sketch

_EXAMPLES = 6
Columns = dict[str, Any]


@dataclass(frozen=True)
class ModelsAndAttacks:
    """What workers need besides the images: sent to each of them once."""

    models: Mapping[tuple[str, str], FrozenModel]
    """By data set and model."""
    attacks: Mapping[str, Attack]


@dataclass(frozen=True)
class Work:
    """One model, one attack and one slice of images, with everything loaded."""

    dataset: DatasetInfo
    model: str
    attack: str
    split: str
    budgets: tuple[float, ...]
    units: str
    threat: Threat
    seed: int
    indices: Indices
    images: Tensor
    labels: Tensor
    with_signals: bool
    with_baselines: bool
    thorough: bool
    exhaustive: bool
    limits: Mapping[str, float]
    surrogate: tuple[str, Tensor] | None
    example_budgets: tuple[float, ...]
    save_images: bool
    draws: int
    is_sample: bool
    """Return only evidence of what the attack does, and no records."""


@dataclass(frozen=True)
class WorkResult:
    """The contents of a work item's files."""

    records: bytes
    examples: bytes | None = None
    images: IO[bytes] | None = None
    evidence: Evidence | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file cannot leave a worker, so its content does."""
        images = self.images and io.BytesIO(self.images.read())
        return WorkResult, (self.records, self.examples, images, self.evidence)


def perform(
    work: Work, shared: ModelsAndAttacks, device: torch.device, scratch: Path | None = None
) -> WorkResult:
    """Saved images wait in a nameless file in the folder `scratch`."""
    task = _task(work, shared, device)
    task.model.tally, task.model.draws = Tally(), work.draws
    proposals = _proposals(work, task, shared.attacks.get(work.attack))
    if work.is_sample:
        return WorkResult(b"", evidence=_sample(task, proposals))
    if not work.save_images:
        return _judge_all(work, task, proposals, None)
    others = {"eps": np.array(work.budgets), "index": work.indices, "clean": work.images.numpy()}
    with ExitStack() as on_error:
        file = on_error.enter_context(tempfile.TemporaryFile(dir=scratch))
        with saved_images.writing(file, (len(work.budgets), *work.images.shape), others) as kept:
            outcome = _judge_all(work, task, proposals, kept)
        on_error.pop_all()
    file.seek(0)
    return replace(outcome, images=file)


def _sample(task: AttackTask, proposals: Iterator[tuple[float, Proposal]]) -> Evidence:
    """The passes tell a longer search from a shorter one, even if both find the same images."""
    changes = [
        sketch(_within_budget(proposal.images, task, eps)[0] - task.images)
        for eps, proposal in proposals
    ]
    return {"perturbations": np.concatenate(changes), "passes": np.array(task.model.tally.passes)}


def _judge_all(
    work: Work,
    task: AttackTask,
    proposals: Iterator[tuple[float, Proposal]],
    kept: IO[bytes] | None,
) -> WorkResult:
    rows: list[Columns] = []
    examples: list[Columns] = []
    drew = False
    for eps, proposal in proposals:
        images, size, repaired = _within_budget(proposal.images, task, eps)
        generators = generator_states(images.device)
        prediction = judge(task.model, images, work.seed, work.with_signals)
        drew = drew or generators != generator_states(images.device)
        count = len(images)
        columns = {
            "eps": np.full(count, eps),
            "index": work.indices,
            "label": work.labels.numpy(),
            "prediction": predicted(prediction.logits),
            "perturbation": size,
            "radius": np.full(count, np.nan, np.float32)
            if proposal.radius is None
            else proposal.radius,
            "late": np.zeros(count, bool) if proposal.late is None else proposal.late,
            "repaired": repaired,
            **_signals(prediction, images, work),
        }
        rows.append({name: _to_numpy(values) for name, values in columns.items()})
        if eps in work.example_budgets:
            examples.append(_example(task.model, images[:_EXAMPLES], eps))
        if kept:
            kept.write(images.contiguous().cpu().numpy().data)

    def ask(batch: Tensor) -> Tensor:
        return judge(task.model, batch, work.seed, work.with_signals).logits

    observed = observe(task.model, ask, images, prediction.logits, drew=drew)
    return WorkResult(
        _parquet(work, rows, observed), _npz(examples, index=work.indices[:_EXAMPLES])
    )


def judge(model: FrozenModel, images: Tensor, seed: int, with_signals: bool) -> Prediction:
    """The verdict on these images.

    A random model gets the same draws each time, or the worst case would collect its bad luck.
    """
    if model.draws > 1:
        seed_everything(seed)
    return model.predict(images) if with_signals else Prediction(model.logits(images))


def within(size: Tensor, eps: float, threat: Threat) -> Tensor:
    """Whether each size is within the budget, give or take float32 rounding."""
    slack = (1e-6 if threat.norm == "linf" else 1e-5) / min(threat.scale)
    return size <= eps * (1 + 1e-5) + slack


def _task(work: Work, shared: ModelsAndAttacks, device: torch.device) -> AttackTask:
    name = work.dataset.name
    task = AttackTask(
        shared.models[name, work.model],
        work.images.to(device),
        work.labels.to(device),
        work.threat,
        work.indices,
        work.seed,
        work.thorough,
        work.exhaustive,
        work.limits,
    )
    if work.surrogate is None:
        return task
    model, labels = work.surrogate
    source = replace(task, model=shared.models[name, model], labels=labels.to(device))
    return replace(task, surrogate=source)


def _proposals(
    work: Work, task: AttackTask, attack: Attack | None
) -> Iterator[tuple[float, Proposal]]:
    if 0 in work.budgets:
        yield 0.0, Proposal(task.images)
    budgets = [eps for eps in work.budgets if eps]
    if attack is not None and budgets:
        seed_everything(work.seed + int(work.indices[0]) + 1)
        # Copies, so that an attack that works in place cannot move the point it is measured from.
        own = replace(task, images=task.images.clone(), labels=task.labels.clone())
        yield from zip(budgets, attack.sweep(own, budgets), strict=True)


def _within_budget(images: Any, task: AttackTask, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The images made legal, their sizes, and which of them had to be changed."""
    clean, threat = task.images, task.threat
    if not isinstance(images, Tensor) or images.shape != clean.shape:
        raise ModelError(f"the attack must return a tensor of shape {tuple(clean.shape)}.")
    images = images.detach().to(clean)
    size, flat = threat.size(images - clean), images.flatten(1)
    legal = within(size, eps, threat) & (flat.amin(1) >= 0) & (flat.amax(1) <= 1)
    if not legal.all():
        mended = threat.project(torch.where(images.isfinite(), images, clean), clean, eps)
        images = pick(legal, images, mended)
        size = threat.size(images - clean)
    return images, size, ~legal


def doubt(logits: Tensor) -> Tensor:
    """One minus the top probability, summed from the others so that it does not round to zero."""
    logits = logits.cpu().double()
    others = rivals(logits, logits.argmax(1)).logsumexp(1)
    return (others - logits.logsumexp(1)).exp()


def _signals(prediction: Prediction, images: Tensor, work: Work) -> Columns:
    signals = {name: values.float() for name, values in prediction.signals.items()}
    signals[MAX_SOFTMAX] = doubt(prediction.logits)  # the calibration error always needs it
    if work.with_baselines:
        mean, std = images.new_tensor(work.dataset.mean), images.new_tensor(work.dataset.std)
        lengths = torch.linalg.vector_norm(images.flatten(2) - mean.unsqueeze(1), dim=2) / std
        signals[INPUT_ENERGY] = lengths.square().sum(1) / images[0].numel()
    return {signal_column(name): values for name, values in signals.items()}


def _example(model: FrozenModel, images: Tensor, eps: float) -> Columns:
    pictures = {"images": images, "reconstructions": model.reconstruct(images)}
    return {"eps": eps} | {
        name: _to_numpy(values.half()) for name, values in pictures.items() if values is not None
    }


def _to_numpy(values: Any) -> Any:
    return values.cpu().numpy().copy() if isinstance(values, Tensor) else values


def _parquet(work: Work, rows: list[Columns], observed: Observed) -> bytes:
    columns = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    names = {"dataset": work.dataset.name, "split": work.split, "model": work.model}
    names |= {"attack": work.attack, "eps_units": work.units}
    shared = {name: pa.repeat(value, len(columns["eps"])) for name, value in names.items()}
    buffer = io.BytesIO()
    repeating = [*shared, "eps", "index", "label", "prediction", "radius"]
    table = pa.table(shared | columns, metadata={OBSERVED: json.dumps(asdict(observed))})
    pq.write_table(table, buffer, use_dictionary=repeating)
    return buffer.getvalue()


def _npz(by_budget: list[Columns], **shared: Any) -> bytes | None:
    if not by_budget:
        return None
    stacked: Columns = {name: np.stack([row[name] for row in by_budget]) for name in by_budget[0]}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **stacked, **shared)
    return buffer.getvalue()
