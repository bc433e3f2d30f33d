"""The one rule for whether a result is complete. Every table, command and exit status uses it.

A model's result on a data set is complete when all that was asked of it finished. An attack that
does not apply to the model is not missing, unless it leaves the model with no attack at all. A run
that asked for no attack is complete with its clean figures.
"""

from dataclasses import dataclass

from harness.records.manifest import Manifest, ModelEntry
from harness.records.schema import CERTIFY, NO_THREAT, OOD, RESERVED_ATTACKS


@dataclass(frozen=True)
class Gap:
    """Something that was asked for and is not in the records."""

    model: str
    dataset: str
    attack: str
    """Empty if the whole model is missing."""
    message: str
    threat: str = NO_THREAT
    """Empty if it is missing under all of them."""

    @property
    def spoils_worst_case(self) -> bool:
        return self.attack != OOD and not self.attack.startswith(CERTIFY)

    def touches(self, entry: ModelEntry) -> bool:
        same_model = (self.model, self.dataset) == (entry.model, entry.dataset)
        return same_model and self.threat in (NO_THREAT, entry.threat)


def gaps(manifest: Manifest) -> list[Gap]:
    found = [Gap(**failure) for failure in manifest.failures]
    for entry in manifest.entries:
        if not any(gap.touches(entry) for gap in found):
            found += _unrecorded_gaps(manifest, entry)
    return found


def gaps_in_worst_case(manifest: Manifest, entry: ModelEntry) -> list[Gap]:
    """With any of these, a worst case over the attacks that did finish would flatter the model."""
    return [gap for gap in gaps(manifest) if gap.touches(entry) and gap.spoils_worst_case]


def _unrecorded_gaps(manifest: Manifest, entry: ModelEntry) -> list[Gap]:
    """Those that no error marked."""
    model, dataset = entry.model, entry.dataset
    if manifest.attacks and set(entry.attacks) <= set(RESERVED_ATTACKS):
        names = ", ".join(manifest.attacks)
        under = f" under {entry.threat}" * (len(manifest.threats) > 1)
        message = f"{model} was not attacked{under}: none of the attacks ({names}) applies to it."
        advice = "Add one that does, such as pgd."
        return [Gap(model, dataset, names, f"{message} {advice}", entry.threat)]
    # In format 1, a surrogate's failure was recorded under its own name alone.
    return [
        Gap(model, dataset, "transfer", f"{model} had no transfer attack: {failure['message']}")
        for failure in manifest.failures
        if entry.not_applied is None
        and failure["dataset"] == dataset
        and failure["model"] == manifest.settings.get("surrogate", "cnn")
        and not failure["attack"]
    ]
