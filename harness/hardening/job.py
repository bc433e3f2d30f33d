"""One hardening in its run folder: finished already, resumed from a checkpoint, or started anew."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config.settings import HardenSettings, flag
from harness.core.errors import InputError, ModelError
from harness.core.storage import digest, file_digest
from harness.hardening.adversary import Adversary
from harness.hardening.images import Images
from harness.hardening.loop import Training
from harness.hardening.planning import make_plan
from harness.hardening.saving import save_hardened
from harness.hardening.state import STATE
from harness.hardening.trainee import Trainee
from harness.loading.checkpoints.hardened import read_hardening
from harness.loading.loaded_model import LoadedModel
from harness.protocol.attacks import identity
from harness.records.folder import RunFolder
from harness.records.hardening import CHECKPOINT_FILE, WEIGHTS_FILE, Hardening
from harness.runtime import crashes
from harness.runtime.journal import Journal
from harness.training.checkpoints import read_saved

_TRAINING_TIME_SHARE = 0.7
"""Training ends at this share of `--time-limit`. We chose it to leave time for the attacks."""
_OPTIONS = ("method", "epochs", "max_clean_loss", "eps_units", "seed", "quick")
"""A repeated command must keep these options. It may give the attacks another time limit."""
_HASHED_PARTS = {
    "weights": "it started from other weights",
    "model": "its model or preprocessing differs",
    "images": "its training images or labels differ",
    "threats": "it is for other threats or budgets",
}


class Job:
    """A request to harden one model. Creating it refuses unreadable training images."""

    def __init__(
        self,
        loaded: LoadedModel,
        adversaries: Sequence[Adversary],
        settings: HardenSettings,
        journal: Journal,
    ) -> None:
        self.loaded, self.adversaries = loaded, adversaries
        self.settings, self.journal = settings, journal
        self.images = Images.of(loaded)
        for indices in (self.images.validation, self.images.training):
            self.images.split.check(indices)
        threats = sorted((a.threat.name, identity(a.threat), a.eps) for a in adversaries)
        self.request = {name: getattr(settings, name) for name in _OPTIONS} | {
            "weights": loaded.weights_hash,
            "model": digest(loaded.name, loaded.built.code, loaded.classes.outputs.tolist()),
            "images": self.images.split.fingerprint,
            "threats": digest(threats),
        }

    def finish_in(self, folder: RunFolder) -> None:
        """Make sure that the folder, which must be locked, holds the hardened weights."""
        weights, checkpoint = folder.path / WEIGHTS_FILE, folder.path / CHECKPOINT_FILE
        say = self.journal.messenger.say
        # If a model crashes, `crashes.supervise` runs the command again, which must keep the work.
        if self.settings.fresh and not crashes.recall("fresh"):
            if checkpoint.exists():
                say("--fresh discards the unfinished training, which would otherwise be resumed.")
            _start_afresh(folder)
            crashes.post("fresh", "done")
        if weights.exists():
            self._require_same_request(read_hardening(weights).request, folder)
            say(f"{weights} is finished already. --fresh would train it again.")
        else:
            if saved := read_saved(checkpoint):
                self._require_same_request(saved["request"], folder)
            if not self.settings.out:
                say(f"Run folder: {folder.path} (--out {folder.path} resumes it)")
            name, data = self.loaded.name, self.loaded.data.info.name
            if not self.journal.attempt(name, data, lambda: self._train(saved, checkpoint)):
                raise ModelError(f"{self.journal.failures[-1]['message']} No weights were written.")
        checkpoint.unlink(missing_ok=True)

    def _train(self, saved: dict[str, Any], checkpoint: Path) -> None:
        loaded, settings, messenger = self.loaded, self.settings, self.journal.messenger
        trainee = Trainee(loaded, len(self.images.training))
        if saved:
            plan = STATE.validate_python(saved["state"]).plan
        else:
            limit, started = settings.time_limit, self.journal.started
            deadline = started + _TRAINING_TIME_SHARE * limit if limit else None
            plan = make_plan(trainee, self.images, self.adversaries, settings, deadline)
        training = Training(trainee, self.images, self.adversaries, plan, settings, messenger)
        if saved:
            training.resume(saved)
            messenger.say(f"Resuming at epoch {training.state.epoch:.1f}")
        state = training.run(
            checkpoint, self.request, f"Hardening {loaded.name} ({settings.method})"
        )
        hardening = Hardening(
            model=loaded.name,
            dataset=loaded.data.info.name,
            request=self.request,
            budgets={adversary.threat.name: adversary.eps for adversary in self.adversaries},
            plan=plan,
            validations=state.validations,
            recoveries=state.recoveries,
            kept=state.kept,
            is_averaged=state.is_averaged,
            seconds=state.seconds,
            longer_attacks=state.longer_attacks,
        )
        save_hardened(loaded, hardening, checkpoint.parent)
        messenger.say(f"Wrote {checkpoint.with_name(WEIGHTS_FILE)}")

    def _require_same_request(self, old: Mapping[str, Any], folder: RunFolder) -> None:
        differences = [
            _HASHED_PARTS.get(name) or f"its {flag(name)} is {_as_given(old.get(name))}"
            for name, value in self.request.items()
            if old.get(name) != value
        ]
        if differences:
            raise InputError(
                f"{folder.path} holds a different hardening: {'; '.join(differences)}. Give --out "
                "another folder, or pass --fresh to set that one aside."
            )


def _as_given(value: object) -> object:
    return "not set" if value is None or value is False else value


def _start_afresh(folder: RunFolder) -> None:
    """Set aside the records and any finished weights, which are never deleted."""
    folder.start_afresh()
    (folder.path / CHECKPOINT_FILE).unlink(missing_ok=True)
    if (weights := folder.path / WEIGHTS_FILE).exists():
        kept = folder.path / "superseded" / f"{weights.stem}-{file_digest(weights)}{weights.suffix}"
        kept.parent.mkdir(exist_ok=True)
        weights.replace(kept)
