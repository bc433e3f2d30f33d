"""Querying a model that may be a remote service, so that an outage never passes for its answer.

During an outage a service may raise, answer with junk, or give every image one class. A healthy
model may abstain or repeat itself too. A reference image tells the two apart: it is an image to
which the service has given another answer before, and which is sent again.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import tenacity
import torch
from torch import Tensor

from harness.core.errors import ModelError, Outage, OutOfQueries, OutOfTime, describe
from harness.core.inference.background import in_background
from harness.core.inference.query_log import QueryLog
from harness.core.inference.torch_errors import out_of_memory

Send = Callable[[Tensor], Tensor]
"""A function that takes any number of images, and returns a row of scores for each."""

_ATTEMPTS = 20
"""The most attempts at one call. We chose it with the pauses, to outlast a short outage."""
RETRY_PAUSES = tenacity.wait_exponential(0.05, exp_base=1.3)
"""The pauses between attempts, which add up to 24 s. Any tenacity wait function may replace it."""
_PROGRAMMING_ERRORS = (
    *(TypeError, ValueError, LookupError, AttributeError, NameError),
    *(AssertionError, ImportError, RuntimeError),
)
"""The errors that are not retried if the function has never worked."""
_MAX_STREAK = 32
"""A reference is sent after this many equal answers. We chose it so that checks cost little."""
_REFERENCES = 2
"""Two references have different answers, so one of them differs from any fixed answer."""
_SHARE_FOR_ABSTENTIONS = 0.05
"""The largest share of all queries that we let a search spend on confirming abstentions."""


@dataclass(eq=False)
class Service:
    """The retries, the checks and the log of the queries to one model."""

    call_timeout: float = math.inf
    """The seconds after which a call counts as hanging."""
    sent: int = 0
    """The number of images that have been sent, including those in calls that failed."""
    is_random: bool = False
    """Whether the model is random, so that replacing an answer would bias its draws."""
    misleading_outages: int = 0
    """The number of outages that may have answered some queries before they were noticed."""
    _classes_given: dict[int, tuple[int, ...]] | None = None
    """The classes that the running attack was given, by the hash of the image."""
    _references: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The reference images, each with the answer that it got."""
    _last_answer: Tensor | None = None
    _streak: int = 0
    """The number of equal answers in a row, since a reference was last sent."""
    _abstention_queries: int = 0
    _is_down: bool = False
    _is_judging: bool = False
    _log: QueryLog | None = None

    def ask(self, batch: Tensor, send: Send, deadline: float | None, *, has_worked: bool) -> Tensor:
        """Return the service's scores for a batch, retrying and confirming them where needed.

        Args:
            batch: The images.
            send: The function that makes one call.
            deadline: The `time.time()` at which to raise `OutOfTime`, if any.
            has_worked: Whether the function is known to take such batches. Any error is then taken
                for an outage, and not for a mistake in the function.
        """
        logged = self._log.read_answer(batch) if self._log else None
        if logged is not None:
            return logged

        def timed(images: Tensor) -> Tensor:
            return self._send_in_time(send, images, deadline)

        answer = self._retry(lambda _: timed(batch), has_worked=has_worked)
        answer = self._confirm(batch, answer, timed)
        self._keep_references(batch, answer)
        if self._log:
            self._log.add(batch, answer)
        return answer

    @contextmanager
    def judging(self) -> Iterator[None]:
        """Within this context, ask again for every answer that an outage could have given."""
        before = self._is_judging
        self._is_judging = True
        try:
            yield
        finally:
            self._is_judging = before

    @contextmanager
    def recording_classes(self) -> Iterator[Callable[[Tensor], tuple[int, ...]]]:
        """Yield a function from an image to the classes that it was given within this context."""
        classes = self._classes_given = {}
        try:
            yield lambda image: classes.get(hash(image.cpu().numpy().tobytes()), ())
        finally:
            self._classes_given = None

    def record_classes(self, batch: Tensor, classes: Tensor) -> None:
        if self._classes_given is not None:
            for image, given in zip(batch.detach().cpu().numpy(), classes.tolist(), strict=True):
                key = hash(image.tobytes())
                self._classes_given[key] = tuple({*self._classes_given.get(key, ()), given})

    @contextmanager
    def logging(self, path: Path) -> Iterator[None]:
        """Within this context, reuse the answers in this file, and then add new ones to it."""
        path.parent.mkdir(exist_ok=True)
        with path.open("a+b") as file:
            log = self._log = QueryLog(file)
            try:
                yield
            except ModelError as error:
                if not _is_interruption(error):  # The same answers would lead to the same failure.
                    log.clear()
                raise
            finally:
                self._log = None

    def _send_in_time(self, send: Send, images: Tensor, deadline: float | None) -> Tensor:
        seconds_left = deadline - time.time() if deadline else math.inf
        if seconds_left < 0:
            raise OutOfTime
        seconds = min(seconds_left, self.call_timeout)
        if seconds == math.inf:
            return send(images)
        call = in_background(torch.no_grad()(lambda: send(images)), seconds)
        if call.done():
            return call.result()
        if seconds_left < self.call_timeout:
            raise OutOfTime
        self._is_down = True
        raise Outage(f"a call has not returned in {seconds:.0f} s. Give the function a timeout.")

    def _retry(self, attempt: Callable[[int], Tensor], *, has_worked: bool = True) -> Tensor:
        """Call `attempt` with the number of the attempt until it succeeds, or raise `Outage`."""

        def is_transient(error: BaseException) -> bool:
            cause = error.__cause__ or error
            is_mistake = not has_worked and isinstance(cause, _PROGRAMMING_ERRORS)
            is_final = is_mistake or _is_interruption(error) or out_of_memory(error)
            return isinstance(error, ModelError) and not is_final

        retrying = tenacity.Retrying(
            # A service that is down gets one attempt, or every later attack would wait for it too.
            stop=tenacity.stop_after_attempt(1 if self._is_down else _ATTEMPTS),
            wait=RETRY_PAUSES,
            retry=tenacity.retry_if_exception(is_transient),
        )
        try:
            answer = retrying(lambda: attempt(retrying.statistics["attempt_number"]))
        except tenacity.RetryError as error:
            self._is_down = True
            cause = error.last_attempt.exception()
            raise Outage(f"on every attempt, {describe(cause or error)}") from cause
        self._is_down = False
        return answer

    def _suspect_rows(self, answer: Tensor, earlier: int) -> tuple[Tensor, bool]:
        """Return the rows that an outage may have given, and whether a spot check is enough.

        `earlier` is the part of the current streak of equal answers that came in earlier calls.
        """
        junk = _is_junk(answer)
        may_confirm = self._abstention_queries <= _SHARE_FOR_ABSTENTIONS * self.sent
        if junk.any() and (self._is_judging or may_confirm):
            return junk, self.is_random
        if self._is_judging and self._streak >= len(answer) and _may_be_fixed(answer, earlier):
            return torch.ones_like(junk), self.is_random
        return torch.full_like(junk, self._streak >= _MAX_STREAK), True

    def _confirm(self, batch: Tensor, answer: Tensor, send: Send) -> Tensor:
        """Return the answer, in which any rows that an outage gave have been asked for again."""
        earlier = self._count_streak(answer)
        rows, is_spot_check = self._suspect_rows(answer, earlier)
        if not rows.any():
            return answer
        suspect = answer[rows][-1]
        references = [image for image, given in self._references if not _same(given, suspect)]
        if not references:
            return answer
        self._streak = 0
        sent_before = self.sent

        def is_healthy(reply: Tensor) -> bool:
            return not (_is_junk(reply)[0] or _same(reply[0], suspect))

        def ask_again(attempt: int) -> Tensor:
            # The reference goes first, so an outage that it escapes is over for the others too.
            reply = send(torch.cat([references[attempt % len(references)], batch[rows]]))
            if not is_healthy(reply):
                raise ModelError(
                    "it gave junk or one fixed answer, even for an image that it had classified "
                    "before. Finished work is kept: run it again with the same --out to go on."
                )
            return reply[1:]

        if is_spot_check:
            # The outage may just have ended, so a few of its images go with the reference.
            few = slice(0) if self.is_random else slice(None, None, max(16, len(batch) // 3))
            reply = self._retry(lambda _: send(torch.cat([references[0], batch[few]])))
            if is_healthy(reply) and _same(reply[1:], answer[few]):
                if _is_junk(answer).any():
                    self._abstention_queries += 1
                return answer
        corrected = answer.index_put((rows,), self._retry(ask_again))
        if _is_junk(corrected).any() and not self._is_judging:
            self._abstention_queries += self.sent - sent_before
        if earlier and not _same(corrected, answer):
            self.misleading_outages += 1
            if self._log:
                self._log.clear()
        return corrected

    def _count_streak(self, answer: Tensor) -> int:
        """Update the streak of equal answers, and return how many of them came in earlier calls."""
        last = answer[-1].clone()
        equal = (answer.nan_to_num() == last.nan_to_num()).all(1)
        trailing = int(equal.flip(0).cumprod(0).sum())
        is_unchanged = self._last_answer is not None and _same(self._last_answer, last)
        earlier = self._streak if is_unchanged and trailing == len(answer) else 0
        self._last_answer, self._streak = last, earlier + trailing
        return earlier

    def _keep_references(self, batch: Tensor, answer: Tensor) -> None:
        while len(self._references) < _REFERENCES:
            is_new = ~_is_junk(answer)
            for _, given in self._references:
                is_new &= (answer != given).any(1) if given.shape == answer[0].shape else False
            if not is_new.any():
                return
            row = int(is_new.nonzero()[0])
            self._references.append((batch[row, None].detach().clone(), answer[row].clone()))


def _is_interruption(error: BaseException) -> bool:
    """Return whether the error, or its cause if a library has wrapped it, only halts the work."""
    return any(isinstance(e, Outage | OutOfTime | OutOfQueries) for e in (error, error.__cause__))


def _is_junk(answer: Tensor) -> Tensor:
    """Return a mask of the rows that name no class. A label that the data lacks is a row of NaN."""
    is_flat = (answer == answer[:, :1]).all(1) & (answer.shape[1] > 1)
    return answer.isnan().any(1) | is_flat


def _may_be_fixed(answer: Tensor, earlier: int) -> bool:
    """Return whether equal answers could be an outage's: several rows, or a single label."""
    return len(answer) + earlier > 1 or bool(((answer == 0) | (answer == 1)).all())


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.nan_to_num())
