"""Taking a model's weights from the cache if they pass a replay, or else training the model."""

import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from harness.core.adapter import ModelAdapter
from harness.loading.building import BuiltModel, build_adapter
from harness.runtime.environment import isolated
from harness.runtime.progress import Messenger
from harness.training import cache
from harness.training.checkpoints import read_checkpoint
from harness.training.fingerprint import Fingerprinter
from harness.training.loop import TrainingJob, train
from harness.training.replay import ReuseDecision, TrainingReplay
from harness.training.stored import History, State, StoredWeights, TrainingFingerprint

_DAMAGED = ReuseDecision("stale", "the file is damaged")


class _File(NamedTuple):
    """One version of a file. Another run may replace the file at any time."""

    modified_ns: int
    path: Path


class TrainedWeights:
    """The weights of one model.

    Create this object before the adapter is frozen, because it notes which weights are trainable.
    """

    def __init__(self, built: BuiltModel, device: torch.device, *, fresh: bool) -> None:
        self.path: Path | None = None
        self.history: History = []
        self.notes: list[str] = []
        self._built = built
        self._device = device
        self.trainable = [weight for weight in built.adapter.parameters() if weight.requires_grad]
        self._verdicts: dict[_File, ReuseDecision] = {}
        self._replay: TrainingReplay | None = None
        self._ruled_out: list[_File] = []
        if job := built.job:
            self._key = cache.weights_path(built.name, built.code, built.adapter, job)
            if fresh:  # Weights that another run trains from now on count as fresh too.
                self._ruled_out = self._all_files()
            if not built.source.is_built_in:
                rebuild = partial(_rebuild_untrained, built, job.seed)
                self._replay = TrainingReplay(Fingerprinter(rebuild, job, device))

    def load_cached(self) -> bool:
        """Load the weights from the cache. Return False if the model must still be trained."""
        if self._built.job is None or self.path:
            return True
        file = self._reusable()
        if file is None or not (history := cache.load(self._built.adapter, file.path)):
            return False
        self.path, self.history = file.path, history
        if (verdict := self._verdicts[file]).reason:
            checked = (
                "only their validation accuracy could be checked"
                if verdict.status == "unchecked"
                else "a change smaller than that noise would go unseen"
            )
            self.notes.append(
                f"The cached weights of {self._built.name} are used, but {checked}, since "
                f"{verdict.reason}. If its training has changed, pass --fresh to train it again."
            )
        return True

    def train(self, messenger: Messenger) -> None:
        """Train the model unless its weights are cached, and freeze it."""
        if (job := self._built.job) is None:
            return
        cache.remove_leftovers()
        if not self.load_cached():
            with cache.lock(self._key):
                if not self.load_cached():  # Another run may have trained the model meanwhile.
                    self._train_and_save(job, messenger)
        self._built.adapter.eval().requires_grad_(False)

    @property
    def _checkpoint(self) -> Path:
        return self._key.with_suffix(".checkpoint")

    def _all_files(self) -> list[_File]:
        return _newest_first(self._key) + _newest_first(self._checkpoint)

    def _eligible(self, key: Path) -> list[_File]:
        """Return the files under this key, without those that `--fresh` rules out."""
        return [file for file in _newest_first(key) if file not in self._ruled_out]

    def _reusable(self) -> _File | None:
        """Return the newest file that passes the replay, or else the only unchecked file."""
        unchecked = []
        for file in self._eligible(self._key):
            verdict = self._verdict(file)
            if verdict.status == "reusable":
                return file
            if verdict.status == "unchecked":
                unchecked.append(file)
        return unchecked[0] if len(unchecked) == 1 else None

    def _verdict(self, file: _File) -> ReuseDecision:
        if file not in self._verdicts:
            is_checkpoint = file.path.suffix == self._checkpoint.suffix
            stored = read_checkpoint(file.path) if is_checkpoint else cache.read(file.path)
            if stored is None or self._replay is None:
                self._verdicts[file] = ReuseDecision("reusable") if stored else _DAMAGED
            else:
                with isolated():
                    self._verdicts[file] = self._replay.check(stored)
        return self._verdicts[file]

    def _train_and_save(self, job: TrainingJob, messenger: Messenger) -> None:
        name, adapter = self._built.name, self._built.adapter
        if rejected := self._eligible(self._key):
            reason = self._verdict(rejected[0]).reason
            messenger.say(f"The cached weights of {name} are not used: {reason}.")
        checkpoint = self._choose_checkpoint(messenger)
        for weight in self.trainable:
            weight.requires_grad_()
        title = f"Training {name} on {adapter.dataset.name}"
        with messenger.progress(title, job.epochs * job.steps_per_epoch) as update:

            def report(steps: int, history: History) -> None:
                status = f"epoch {len(history) + 1}/{job.epochs}"
                if history:
                    status += f", validation {history[-1]['validation_accuracy']:.2%}"
                update(steps, status)

            history = train(adapter, job, self._device, checkpoint, report, self._fingerprint_of)
        state = adapter.state_dict()
        trained = StoredWeights(state, history, self._fingerprint_of(state, adapter))
        self.path = cache.save(trained, self._key, self._replaced())
        self.history = history
        checkpoint.unlink(missing_ok=True)

    def _choose_checkpoint(self, messenger: Messenger) -> Path:
        """Return a checkpoint to resume, or else an unused path.

        A checkpoint must pass the replay, because the finished weights will count as checked.
        """
        files = self._eligible(self._checkpoint)
        for file in files:
            if self._verdict(file) is _DAMAGED:
                file.path.unlink()
            elif self._verdict(file).status == "reusable":
                return file.path
        if files:
            reason = self._verdict(files[0]).reason
            messenger.say(f"The interrupted epochs of {self._built.name} are not used: {reason}.")
        taken = self._checkpoint.exists()
        return cache.variant(self._checkpoint, uuid.uuid4().hex[:16]) if taken else self._checkpoint

    def _fingerprint_of(
        self, state: State, trained: ModelAdapter | None = None
    ) -> TrainingFingerprint | None:
        with isolated():
            return self._replay.fingerprint_of(state, trained) if self._replay else None

    def _replaced(self) -> list[Path]:
        """Return the files that `--fresh` ruled out, and that a later run could reuse."""
        present = self._all_files()
        passed_over = [file for file in self._ruled_out if file in present]
        return [file.path for file in passed_over if self._verdict(file).status != "stale"]


def _rebuild_untrained(built: BuiltModel, seed: int) -> ModelAdapter:
    """Build a second, untrained adapter with the same precision and choice of logits."""
    adapter = build_adapter(built.source, built.adapter.dataset, seed)[0]
    adapter._logits_path = built.adapter._logits_path
    was_widened = all(weight.dtype == torch.float32 for weight in built.adapter.parameters())
    return adapter.float() if was_widened else adapter


def _newest_first(key: Path) -> list[_File]:
    files = []
    for path in cache.variants(key):
        with suppress(FileNotFoundError):  # Another run may have just moved the file.
            files.append(_File(path.stat().st_mtime_ns, path))
    return sorted(files, reverse=True)
