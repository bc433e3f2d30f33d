"""Having an attack's proposals judged, and turning the verdicts into a record file."""

import io
import json
from dataclasses import asdict, replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from harness.core.adapter import Prediction
from harness.core.attack import Attack
from harness.core.goal import Goal
from harness.core.inference.repeatability import generator_states
from harness.core.task_names import scoring_of
from harness.core.tensors import to_numpy
from harness.core.threat import Ball, Legal
from harness.engine.executors.work import Columns, Work, WorkResult
from harness.engine.worker.broken_images import BrokenImages
from harness.engine.worker.drawings import DrawingWriter
from harness.engine.worker.examples import ExampleWriter
from harness.engine.worker.judge import expected_logits, judge, max_softmax_score
from harness.engine.worker.plugin_checks import is_plugin, require_true_radii
from harness.engine.worker.proposals import Proposed, Task, legal_images, propose
from harness.engine.worker.runtime_checks import observe
from harness.engine.worker.saved_predictions import predictions_after_saving
from harness.records import saved_images
from harness.records.schema import (
    CALIBRATION,
    INPUT_ENERGY,
    MARGIN,
    MAX_SOFTMAX,
    NO_THREAT,
    OBSERVED,
    OOD,
    TARGET,
    Array,
    signal_column,
)
from harness.toolkit import PixelSet


class Recorder:
    """Collects the records of one work item, budget by budget. Clean images have no `attack`."""

    def __init__(self, work: Work, task: Task, attack: Attack | None) -> None:
        self.work, self.task, self.attack = work, task, attack
        self.broken: BrokenImages | None = None
        if work.broken_records is not None:
            self.broken = BrokenImages(work.broken_records, work.indices, task.threat.nested)
        self.image_stream: IO[bytes] | None = None
        """Under `--save-adversarial`, the judged images are written to this stream."""
        self.saved_arrays: dict[str, Array] = {}
        """The arrays that are stored in the same file as those images."""
        self._examples = ExampleWriter(work, task)
        self._drawings = DrawingWriter(work, task)
        self._scoring = scoring_of(work.dataset.task)
        self._by_budget: dict[float, Columns] = {}
        self._last_judged: tuple[Tensor, Tensor] | None = None
        self._used_randomness = False

    def record_all(self) -> WorkResult:
        unbroken = self.broken.unbroken_positions if self.broken else None
        task, searches = self.task, iter([self.task.labels])
        if self.attack and self.attack.traits.needs != frozenset():  # Noise aims at no unit.
            searches = task.model.task.searches(task.labels)
        for truth in searches:
            for proposed in propose(self.work, replace(task, labels=truth), self.attack, unbroken):
                self.record(proposed)
        return self.result()

    def record(self, proposed: Proposed) -> None:
        """Judge the proposals for one budget, and add their rows."""
        legal = legal_images(self.task, proposed)
        images = legal.images
        if proposed.rows is not None:
            images = self.task.images.index_copy(0, proposed.rows, legal.images)
        self._examples.add_to_gallery(proposed.eps, images)
        if self.image_stream:
            self._save_images(self.image_stream, images, proposed)
        columns = self._judge(proposed, legal, images) if len(legal.images) else {}
        if self.broken:
            columns = self.broken.complete(proposed.eps, columns)
        if earlier := self._by_budget.get(proposed.eps):  # The task has several searches.
            columns = dict(self._scoring.worst(earlier, columns))
        self._by_budget[proposed.eps] = columns

    def result(self) -> WorkResult:
        observed = observe(
            self.task.model, self._logits, self._last_judged, used_randomness=self._used_randomness
        )
        parts = list(self._by_budget.values())
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        threat = self.work.threat if self.attack else NO_THREAT
        names = self.work.name_columns(threat, len(columns["eps"]))
        table = pa.table(names | columns, metadata={OBSERVED: json.dumps(asdict(observed))})
        buffer = io.BytesIO()
        repetitive = [*names, "eps", "index", "label", "prediction", "radius"]
        pq.write_table(table, buffer, use_dictionary=repetitive)
        return WorkResult(
            buffer.getvalue(), self._examples.file_content() or self._drawings.file_content()
        )

    def _judge(self, proposed: Proposed, legal: Legal, images: Tensor) -> Columns:
        """Return the rows of the attacked images. `images` is the whole slice, `legal` its part."""
        work, task = self.work, self.task
        eps, rows, proposal = proposed
        states_before = generator_states(images.device)
        verdict = judge(task.model, images, work.indices, work.seed, work.with_signals, rows)
        self._used_randomness |= states_before != generator_states(images.device)
        self._last_judged = legal.images, task.model.task.summary(verdict.logits)

        count = len(legal.images)
        positions = np.arange(count) if rows is None else rows.cpu().numpy()
        goal = task.goal if rows is None else task.goal[rows]
        answers = task.model.task.score(verdict.logits, goal.labels)
        radius, late = (proposal.radius, proposal.late) if proposal else (None, None)
        if self._scoring.has_one_class:
            if radius is not None and is_plugin(self.attack) and task.model.draws == 1:
                require_true_radii(radius, eps, legal.size, goal.is_met(answers["prediction"]))
            answers |= {} if goal.targets is None else {TARGET: goal.targets}
            answers[MARGIN] = self._margins(goal, legal.images, verdict.logits)
        columns = {
            "eps": np.full(count, eps),
            "index": work.indices[positions],
            **answers,
            "perturbation": legal.size,
            "radius": np.full(count, np.nan) if radius is None else radius,
            "late": np.zeros(count) if late is None else late,
            "repaired": legal.repaired,
            **(self._signals(verdict, legal.images) if self._scoring.has_one_class else {}),
        }
        columns = {name: to_numpy(values) for name, values in columns.items()}
        columns["radius"] = columns["radius"].astype(np.float32)
        columns["late"] = columns["late"].astype(bool)
        self._examples.add_first_broken(eps, columns, positions, legal.images)
        self._drawings.add(eps, positions, legal.images, verdict.logits)
        return columns

    def _margins(self, goal: Goal, images: Tensor, logits: Tensor) -> Tensor:
        if self.work.attack in (CALIBRATION, OOD):  # No attack starts from these images.
            return torch.full((len(images),), torch.nan)
        return goal.margin(expected_logits(self.task.model, images, logits, self.work.seed))

    def _signals(self, verdict: Prediction, images: Tensor) -> Columns:
        signals = {name: values.float() for name, values in verdict.signals.items()}
        # The calibration error needs the max-softmax score even under --no-detection.
        signals[MAX_SOFTMAX] = max_softmax_score(verdict.logits)
        if self.work.with_baselines:
            # The input energy is the mean square of the standardised pixels.
            mean = images.new_tensor(self.work.dataset.mean)
            std = images.new_tensor(self.work.dataset.std)
            lengths = torch.linalg.vector_norm(images.flatten(2) - mean.unsqueeze(1), dim=2) / std
            signals[INPUT_ENERGY] = lengths.square().sum(1) / images[0].numel()
        return {signal_column(name): values for name, values in signals.items()}

    def _save_images(self, stream: IO[bytes], images: Tensor, proposed: Proposed) -> None:
        work, task = self.work, self.task
        eps, rows, proposal = proposed
        stream.write(images.contiguous().cpu().numpy().data)
        if proposal is None:
            return
        budget = work.budgets.index(eps)
        # If a proposal is not the image itself, as for a rotation, `verify` needs it to check that
        # the image is legal.
        if not isinstance(task.threat, Ball | PixelSet):
            self.saved_arrays[saved_images.proposals_name(budget)] = to_numpy(proposal.images)
        if task.threat.adversarial:
            by_format = predictions_after_saving(task.model, images, work.indices, work.seed, rows)
            for file_format, classes in by_format.items():
                self.saved_arrays[saved_images.verdicts_name(file_format, budget)] = classes

    def _logits(self, images: Tensor) -> Tensor:
        model = self.task.model
        verdict = judge(model, images, None, self.work.seed, self.work.with_signals)
        return model.task.summary(verdict.logits)
