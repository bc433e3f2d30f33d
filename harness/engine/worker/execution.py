"""The worker's entry point, which turns one work item into the contents of its files."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch

from harness.core.attack import Attack, AttackTask
from harness.core.inference.pass_counts import Tally
from harness.engine.executors.work import SharedObjects, Work, WorkResult
from harness.engine.worker.certifier import run_certifier
from harness.engine.worker.proposals import Task, legal_images, propose
from harness.engine.worker.recorder import Recorder
from harness.loading.output_fingerprint import sketch
from harness.records import saved_images
from harness.records.folder import RunFolder
from harness.records.replay import ReplayData


def execute(
    work: Work, shared: SharedObjects, device: torch.device, folder: RunFolder | None = None
) -> WorkResult:
    """Run one work item. `folder` is None on a cluster, whose workers cannot reach it."""
    with shared.until(work.deadline), ExitStack() as stack:
        if work.certification:
            return run_certifier(work, work.certification, shared, device)
        task = make_task(work, shared, device)
        task.model.tally = Tally()
        attack = shared.attack_for(work)
        log = folder.query_log(work.query_log) if folder and work.query_log else None
        if log and task.model.service:
            stack.enter_context(task.model.service.logging(log))
        if work.is_replay:
            return WorkResult(b"", replay_data=_replay_data(work, task, attack))
        recorder = Recorder(work, task, attack)
        return _record_and_save(recorder, folder) if work.save_images else recorder.record_all()


def make_task(work: Work, shared: SharedObjects, device: torch.device) -> Task:
    dataset = work.dataset.name
    model = shared.models[dataset, work.model]
    model.draws = work.draws
    task = AttackTask(
        model=model,
        images=work.images.to(device),
        labels=work.goal.labels.to(device),
        targets=None if work.goal.targets is None else work.goal.targets.to(device),
        threat=shared.threats[dataset, work.threat],
        indices=work.indices,
        seed=work.seed,
        past_boundary=work.past_boundary,
        never_give_up=work.never_give_up,
        limits=work.limits,
        most_queries=work.most_queries,
        after_gradients=work.after_gradients,
    )
    if work.surrogate is None:
        return task
    name, goal = work.surrogate
    surrogate_task = replace(
        task,
        model=shared.models[dataset, name],
        labels=goal.labels.to(device),
        targets=None if goal.targets is None else goal.targets.to(device),
    )
    return replace(task, surrogate=surrogate_task)


def _replay_data(work: Work, task: Task, attack: Attack | None) -> ReplayData:
    """Summarise the attack's perturbations and count its passes.

    The passes distinguish a longer search from a shorter one even if both find the same images.
    """
    perturbations = [
        sketch(legal_images(task, proposed).images - task.images)
        for proposed in propose(work, task, attack, unbroken=None)
    ]
    passes = np.array(task.model.tally.forward)
    return {"perturbations": np.concatenate(perturbations), "passes": passes}


def _record_and_save(recorder: Recorder, folder: RunFolder | None) -> WorkResult:
    """Record the item while streaming its images to a temporary file, for `--save-adversarial`."""
    work = recorder.work
    shape = (len(work.budgets), *work.images.shape)
    arrays = {"eps": np.array(work.budgets), "index": work.indices, "clean": work.images.numpy()}
    with ExitStack() as on_error:
        file = on_error.enter_context(tempfile.TemporaryFile(dir=folder.path if folder else None))
        with saved_images.open_for_writing(file, shape, arrays) as stream:
            recorder.image_stream = stream
            result = recorder.record_all()
            arrays |= recorder.saved_arrays
        on_error.pop_all()
    file.seek(0)
    return replace(result, images=file)
