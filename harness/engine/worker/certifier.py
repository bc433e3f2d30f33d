"""Running a certifier on one slice of images, checking its soundness, and recording its answers."""

import io
import time
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from harness.core.threat import Ball
from harness.engine.executors.work import CertificationTask, SharedObjects, Work, WorkResult
from harness.records.schema import COUNTEREXAMPLE
from harness.verification.contract import VerificationQuery, VerificationResult
from harness.verification.worst_points import worst_points

_SHARE_FOR_THE_CHECK = 0.1
"""The most of a solver's time that goes to the soundness check on broken images (our choice)."""


def run_certifier(
    work: Work, task: CertificationTask, shared: SharedObjects, device: torch.device
) -> WorkResult:
    threat = shared.threats[work.dataset.name, work.threat]
    assert isinstance(threat, Ball)
    network = shared.networks.get((work.dataset.name, work.model))
    if network:
        network.network.move_to(device)
    budgets = np.array(work.budgets)[:, None]
    query = VerificationQuery(
        model=shared.models[work.dataset.name, work.model],
        network=network,
        images=work.images.to(device),
        labels=work.goal.labels.tolist(),
        indices=work.indices,
        threat=threat,
        budgets=work.budgets,
        asked=task.unknown & (budgets != 0),
        shortfalls=task.shortfalls,
        seed=work.seed,
        seconds=task.seconds,
        earlier=task.earlier,
    )
    before, started = VerificationResult.continuing(query), time.time()
    answer = task.certifier.certify(query)
    if network and not before.seconds.any():
        # A sound certifier verifies none of the broken images. Any that it does verify are stored
        # as verified, so that the conflict with the attacks stops the run.
        seconds = _SHARE_FOR_THE_CHECK * task.seconds
        check = replace(query, asked=task.broken, seconds=seconds, earlier=None)
        answer.verified |= task.certifier.certify(check).verified
    if network:
        answer.verified |= task.unknown & (budgets == 0)
        if (is_new := answer.verified & ~before.verified).any():
            network.require_agreement(query.model, worst_points(query, is_new))
    if (searched := answer.seconds - before.seconds).any():  # The checks count as a solver's time.
        answer.seconds = before.seconds + searched * (time.time() - started) / searched.sum()

    shape = task.unknown.shape
    counterexamples = np.full(shape, None)
    for position, image in answer.counterexamples.items():
        counterexamples[position] = image.float().cpu().numpy().tobytes()
    grids = {
        "eps": budgets,
        "index": work.indices,
        "label": work.goal.labels.numpy(),
        "asked": task.unknown,
        "proved": answer.verified,
        "shortfall": answer.shortfalls,
        "abstained": answer.abstained,
    }
    if task.certifier.seconds:
        grids |= {"seconds": answer.seconds, "expected_seconds": answer.expected_seconds}
    columns = work.name_columns(work.threat, counterexamples.size)
    columns |= {name: np.broadcast_to(grid, shape).ravel() for name, grid in grids.items()}
    columns[COUNTEREXAMPLE] = pa.array(counterexamples.ravel(), pa.binary())
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return WorkResult(buffer.getvalue())
