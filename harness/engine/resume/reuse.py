"""Deciding which stored records can be reused.

A record is found by its key. A key cannot cover everything that a user's code depends on, so the
records of a user's model or attack are reused only if a *replay* gives the same outputs as before.
"""

import io
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from harness.core.scoring import CORRECT
from harness.core.storage import digest
from harness.data.splits import array_hash
from harness.engine.executors.dispatch import Dispatcher, Pending
from harness.engine.executors.work import WorkResult
from harness.engine.items import AuditItem, Item, unattacked_items
from harness.loading.loaded_model import LoadedModel
from harness.loading.output_fingerprint import sample_outputs
from harness.planning.model_plan import ModelPlan
from harness.planning.plan import one_plan_per_model
from harness.protocol.data_protocol import Protocol
from harness.records.folder import RunFolder
from harness.records.replay import ReplayData, agrees
from harness.records.schema import CLEAN, MAX_SOFTMAX, signal_column
from harness.runtime.progress import Messenger

_SIGNAL_TOLERANCE = 2e-3
"""The relative change in a replayed signal that still counts as rounding. It is our choice."""
_REPLAYS_OF_A_SERVICE = 3
"""A service counts as changed only if this many replays differ, so that one glitch does not cost
the queries that were paid for. The number is our choice."""


class StoredWork:
    def __init__(self, folder: RunFolder, messenger: Messenger) -> None:
        self.folder, self.messenger = folder, messenger
        self.revised: set[LoadedModel] = set()
        """The models that have changed or are new, and so have no records."""
        self._stems = folder.stems_by_key()
        self._model_outputs: dict[LoadedModel, ReplayData] = {}
        # A later round need not replay what this run has itself computed or replayed. The two sets
        # of keys are separate, because a replay and a very short first slice have the same key.
        self._trusted_items: set[str] = set()
        self._trusted_replays: set[str] = set()

    # Record files

    def add(self, item: Item, result: WorkResult) -> str:
        key = item.key
        stem = self.folder.add(key, result.records, result.examples, result.images)
        self._stems[key] = sorted({*self._stems.get(key, ()), stem})
        self._trusted_items.add(key)
        if log := self.folder.query_log(key):
            log.unlink(missing_ok=True)
        return stem

    def usable(
        self, item: Item, is_sufficient: Callable[[pd.DataFrame], bool] | None = None
    ) -> tuple[list[str], tuple[float, ...]]:
        """Return the item's usable files and the budgets that they lack, and set aside the rest."""
        stems, missing = [], set(item.budgets)
        for stem in self._stored_stems(item):
            budgets = self.folder.budgets_in(stem)
            if budgets is None or (item.keeps_gallery and not _is_zip(self.folder.examples(stem))):
                self.messenger.say(f"The record {stem} is damaged, and is made again.")
                self._set_aside(item, stem)
            elif (
                budgets <= missing
                and self._has_saved_images(item, stem)
                and (is_sufficient is None or is_sufficient(self.folder.read([stem])))
            ):
                missing -= budgets
                stems.append(stem)
            else:
                self._set_aside(item, stem)
        return stems, tuple(sorted(missing))

    def intact_stems(self, item: Item) -> list[str]:
        """Return the item's files that are not damaged, even if their budgets overlap."""
        return [stem for stem in self._stored_stems(item) if self.folder.budgets_in(stem)]

    def remove(self, item: Item, stem: str) -> None:
        """Delete a record file whose content a newer one of the same item includes."""
        self.folder.remove(stem)
        self._stems[item.key].remove(stem)

    def usable_in_audit(self, item: AuditItem) -> list[str]:
        """Return intact files of the item's attack that hold only this run's images, each once."""
        stems, indices = [], item.plan.protocol.indices
        uncovered = {eps: set(indices.tolist()) for eps in item.plan.sweep.budgets}
        for stem in self._stored_stems(item):
            budgets = self.folder.budgets_in(stem)
            if budgets is None or not self._has_saved_images(item, stem):
                self._set_aside(item, stem)
                continue
            (eps,) = budgets
            images = self.folder.indices_in(stem)
            if images <= uncovered.get(eps, set()):
                uncovered[eps] -= images
                stems.append(stem)
        return stems

    def revision(self, first_item: Item) -> str:
        """Return a hash that changes whenever the records of this item's attack would."""
        needs_replay = first_item.needs_replay
        replay_data = self.folder.replay_data(first_item.as_replay().key) if needs_replay else {}
        return digest(first_item.key, _hashes(replay_data))

    def _stored_stems(self, item: Item) -> list[str]:
        return list(self._stems.get(item.key, ()))

    def _has_saved_images(self, item: Item, stem: str) -> bool:
        return not item.saves_images or _is_zip(self.folder.adversarial(stem))

    def _set_aside(self, item: Item, stem: str) -> None:
        self.folder.set_aside([stem])
        self._stems[item.key].remove(stem)

    # Replaying a user's attack

    def add_replay(self, replay: Item, result: WorkResult) -> None:
        budgets = {"eps": np.array(replay.budgets)}
        self.folder.save_replay_data(replay.key, result.replay_data | budgets)
        self._trusted_replays.add(replay.key)

    def replay_attacks(self, items: Sequence[Item], dispatcher: Dispatcher) -> list[Item]:
        """Discard the records of users' attacks that have changed.

        Returns the replay items whose data must be computed and given to `add_replay`.
        """
        replays = [item.as_replay() for item in items if item.start == 0 and item.needs_replay]
        replays = [replay for replay in replays if replay.key not in self._trusted_replays]
        expected = {
            replay: self.folder.replay_data(replay.key)
            for replay in replays
            if any(self._stored_stems(item) for item in items if item.attack_id == replay.attack_id)
        }
        pending = [
            Pending(replay, tuple(data.pop("eps").tolist()))
            for replay, data in expected.items()
            if data
        ]
        confirmed = [
            replay
            for replay, result in dispatcher.run("Checking stored attacks", pending)
            if agrees(expected[replay], result.replay_data, replay.loaded.device.type)
        ]
        self._trusted_replays.update(replay.key for replay in confirmed)
        for replay in expected:
            if replay not in confirmed and replay.attack_id not in dispatcher.failed:
                self._discard_attack(replay)
        return [replay for replay in replays if replay not in confirmed]

    def _discard_attack(self, item: Item) -> None:
        """Set aside all records of the attack, even for images that a round has not reached."""
        loaded, threat, attack = item.attack_id
        self.messenger.say(
            f"{attack} does not repeat what it did on {loaded.name}, so its records are made again."
        )
        dataset = item.plan.protocol.name
        names = {"dataset": dataset, "model": loaded.name, "threat": threat, "attack": attack}
        for key, stems in list(self._stems.items()):
            if any(self.folder.has_names(stem, names) for stem in stems):
                self.folder.set_aside(self._stems.pop(key))

    # Replaying a user's model

    def replay_model(self, loaded: LoadedModel, protocol: Protocol) -> None:
        """Give a user's model its stored revision if it behaves as before, or else a new one."""
        if loaded.built.source.is_built_in:
            return
        stored = self.folder.replay_data(_replay_name(loaded))
        loaded.revision = str(stored.pop("revision", ""))
        was_random = stored.pop("random", False)
        for _ in range(_REPLAYS_OF_A_SERVICE if stored and loaded.model.service else 1):
            self._model_outputs[loaded] = sample_outputs(loaded)
            if agrees(stored, self._model_outputs[loaded]):
                if was_random:
                    loaded.fit_and_probe(protocol.threats, random=True)
                return
        self._revise(loaded)

    def replay_clean_passes(self, plans: Sequence[ModelPlan], dispatcher: Dispatcher) -> None:
        """Classify all clean images again, and revise a user's model if any answer has changed."""
        items = [
            item
            for plan in one_plan_per_model(plans)
            if not plan.loaded.built.source.is_built_in
            for item in unattacked_items(plan)
            if item.name == CLEAN and self._stored_stems(item)
            if item.key not in self._trusted_items
        ]
        changed, to_check = [], items
        for retries_left in reversed(range(_REPLAYS_OF_A_SERVICE)):
            pending = [Pending(item, item.budgets) for item in to_check]
            results = dispatcher.run("Checking stored records", pending)
            differing = [item for item, result in results if not self._matches(item, result)]
            to_check = [item for item in differing if item.loaded.model.service and retries_left]
            changed += [item.loaded for item in differing if item not in to_check]
        self._trusted_items |= {item.key for item in items}
        for loaded in dict.fromkeys(changed):
            self._revise(loaded)

    def save_model_outputs(self, loaded: LoadedModel, *, random: bool) -> None:
        """Store a user's model's replay data, with its revision and whether it was found random."""
        if loaded in self._model_outputs:
            facts = {"revision": np.array(loaded.revision), "random": np.array(random)}
            self.folder.save_replay_data(_replay_name(loaded), self._model_outputs[loaded] | facts)

    def _revise(self, loaded: LoadedModel) -> None:
        """Give the model a new revision. It is part of every key, so no earlier record is found."""
        self.revised.add(loaded)
        if loaded.revision:
            self.messenger.say(f"{loaded.name} has changed, so its records are made again.")
        loaded.revision = digest(loaded.revision, _hashes(self._model_outputs[loaded]))
        self.save_model_outputs(loaded, random=False)

    def _matches(self, item: Item, result: WorkResult) -> bool:
        """Return whether a repeated clean pass agrees with the item's intact record files."""
        replayed = pd.read_parquet(io.BytesIO(result.records)).sort_values("index", kind="stable")
        stems = self.intact_stems(item)
        return all(_same_answers(self.folder.read([stem]), replayed) for stem in stems)


def _hashes(arrays: ReplayData) -> dict[str, str]:
    return {name: array_hash(values) for name, values in arrays.items()}


def _replay_name(loaded: LoadedModel) -> str:
    return digest(loaded.fingerprint, loaded.data.info.name, loaded.data.test.fingerprint)


def _same_answers(stored: pd.DataFrame, replayed: pd.DataFrame) -> bool:
    answers = CORRECT if CORRECT in stored else "prediction"
    if not np.array_equal(stored[answers], replayed[answers]):
        return False
    for column in (name for name in replayed if str(name).startswith(signal_column(""))):
        before, after = stored[column].to_numpy(), replayed[column].to_numpy()
        # The max-softmax score is tiny on most images, and its leading digits still count.
        scale = 1e-9 if column == signal_column(MAX_SOFTMAX) else np.nan_to_num(abs(before)).mean()
        floor = _SIGNAL_TOLERANCE * float(scale) / 10
        if not np.allclose(before, after, rtol=_SIGNAL_TOLERANCE, atol=floor, equal_nan=True):
            return False
    return True


def _is_zip(path: Path) -> bool:
    """Return whether the file is an undamaged zip archive, as an .npz is."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:
        return False
