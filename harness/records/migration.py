"""Converting a `run.json` of an earlier format as it is read. The file itself is not changed.

Fields that a format did not have take the defaults in `manifest.py`. Three of those cannot be
recovered, and stay None:

- `ModelEntry.shape` and `ModelEntry.probe` were not recorded in format 1.
- `ModelEntry.draws` was not recorded up to format 5. Those runs judged a random model by the mean
  of its draws, so `is_one_draw` is false for them.

Up to format 5, the default preset was `paper`, and named attacks replaced those of a preset. The
stored settings are kept as they are, and `Manifest.preset` interprets them.

Up to format 4, every attack and threat model counts as built in. The record files are never
converted, since their names hold their checksums. Those of format 1 have no `threat` column.
"""

from dataclasses import asdict, replace
from typing import Any

from harness.core.traits import Traits
from harness.records.manifest import FORMAT, ThreatEntry
from harness.records.schema import NO_THREAT, RESERVED_ATTACKS

Json = dict[str, Any]

_THREATS_OF_FORMAT_1 = {
    "linf": ThreatEntry(
        "ℓ∞", "pixel units", "change each pixel by up to ε", nested=True, depends_on_size=False
    ),
    "l2": ThreatEntry(
        "ℓ2",
        "pixel units",
        "change an image by a Euclidean distance of up to ε",
        nested=True,
        depends_on_size=True,
    ),
}
_TRAITS_BY_FAMILY_OF_FORMAT_1 = {
    "iterative": Traits({"gradients"}, iterative=True),
    "one-step": Traits({"gradients"}),
    "query": Traits({"scores"}, iterative=True),
    "adaptive": Traits({"gradients", "signals"}, iterative=True),
    "transfer": Traits({"surrogate"}),
    "noise": Traits(()),
}
_MINIMISING_ATTACKS_OF_FORMAT_1 = ("fab", "min-norm")


def migrate(manifest: Json) -> Json:
    """Return the manifest in the current format. Formats 5 to 8 only added fields."""
    for old_format, convert in {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}.items():
        if manifest["format"] <= old_format:
            manifest = convert(manifest)
    if manifest["format"] <= 6:
        manifest = manifest | {"solver_engine": "milp"}
    return manifest | {"format": FORMAT}


def _from_format_3(manifest: Json) -> Json:
    """Format 3 did not describe a model's preprocessing."""
    entries = [entry | {"preprocessing": "not recorded"} for entry in manifest["entries"]]
    return manifest | {"entries": entries}


def _from_format_2(manifest: Json) -> Json:
    """Format 2 had one threat model, so a failure did not name it."""
    failures = [failure | {"threat": NO_THREAT} for failure in manifest["failures"]]
    return manifest | {"failures": failures}


def _from_format_1(manifest: Json) -> Json:
    """Format 1 had one threat model and one seed, and described an attack by its family."""
    threat = manifest["norm"]

    def convert_attack(name: str, old: Json) -> Json:
        traits = replace(
            _TRAITS_BY_FAMILY_OF_FORMAT_1.get(old["family"], Traits()),
            threats=(threat,),
            stops_at_boundary=not old["full_effort"],
            minimises=name.partition(":")[0] in _MINIMISING_ATTACKS_OF_FORMAT_1,
        )
        kept = {key: old[key] for key in old if key not in ("family", "full_effort")}
        return kept | {"traits": asdict(traits), "feeds_auc": old["full_effort"]}

    def convert_entry(old: Json) -> Json:
        attacks = {name: convert_attack(name, attack) for name, attack in old["attacks"].items()}
        return old | {
            "threat": threat,
            "seed": manifest["seed"],
            "attacks": attacks,
            "not_applied": [name for name in manifest["attacks"] if name not in attacks],
        }

    return manifest | {
        "threats": {threat: asdict(_THREATS_OF_FORMAT_1[threat])},
        "datasets": [dataset | {"threat": threat} for dataset in manifest["datasets"]],
        "entries": [convert_entry(entry) for entry in manifest["entries"]],
        "failures": manifest["failures"] + _lost_transfer_attacks(manifest),
    }


def _lost_transfer_attacks(manifest: Json) -> list[Json]:
    """Format 1 recorded a surrogate's failure, but not that other models lost an attack by it."""
    surrogate, failures = manifest["settings"].get("surrogate", "cnn"), manifest["failures"]
    failed = {(failure["model"], failure["dataset"]) for failure in failures}
    lost = []
    for entry in manifest["entries"]:
        model, dataset = entry["model"], entry["dataset"]
        if (model, dataset) in failed or set(entry["attacks"]) <= set(RESERVED_ATTACKS):
            continue  # The model's result is known to be incomplete already.
        for failure in failures:
            if (failure["model"], failure["dataset"], failure["attack"]) == (
                surrogate,
                dataset,
                "",
            ):
                message = f"{model} had no transfer attack: {failure['message']}"
                lost.append(failure | {"model": model, "attack": "transfer", "message": message})
    return lost
