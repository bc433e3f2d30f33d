"""The section that says how a run was made."""

from collections.abc import Iterator

from harness.records.manifest import Diagnosis, Manifest
from harness.reports.document import ABSENT, Block, Table, Text


def settings(manifest: Manifest) -> Iterator[Block]:
    up_to = "" if manifest.scoring.has_one_class else "up to "
    if manifest.command:
        is_short = any(entry.audit_was_cut_short for entry in manifest.entries)
        run = "the run with a whole audit, which may break more images" if is_short else "the run"
        yield Text(f"This command repeats {run}. So does --config with the run's config.toml.")
        yield Text(manifest.command, "code")
    else:
        yield Text("This run was made from Python objects. Its other options are in config.toml.")
    rows = [
        [
            entry.model,
            entry.dataset,
            entry.weights_hash,
            f"{entry.parameters:,}" if entry.parameters else ABSENT,
            str(len(entry.history) or ABSENT),
            f"{sum(e['seconds'] for e in entry.history) / 60:.1f}" if entry.history else ABSENT,
        ]
        for entry in manifest.distinct_models
    ]
    header = ["Model", "Data", "Weights hash", "Parameters", "Epochs", "Training minutes"]
    yield Table("models", "The models.", header, rows, 3)
    rows = [
        [
            entry.model,
            entry.dataset,
            up_to + "×".join(map(str, entry.shape)),
            _offered(entry.diagnosis),
            entry.preprocessing or "none outside the model",
        ]
        for entry in manifest.distinct_models
        if entry.shape  # A run of format 1 did not record the shape.
    ]
    if rows:
        caption = (
            "Each model's input, and whether it offers gradients, scores or only labels. Images "
            "are attacked before they are normalised."
        )
        header = ["Model", "Data", "Attacked images", "Offers", "Preprocessing"]
        yield Table("preprocessing", caption, header, rows, len(header))
    facts = {
        f"Data: {d.name}": f"{d.evaluated:,} of {d.test_images:,} test images, "
        + f"{d.train_images:,} training images, " * bool(d.train_images)
        + f"shape {up_to}{'×'.join(map(str, d.shape))}, hash {d.hash}"
        for d in manifest.distinct_datasets
    }
    facts |= {"Seed": str(manifest.seed), "Device": manifest.device, **manifest.versions}
    yield Table("settings", "Data and versions.", ["Item", "Value"], [*map(list, facts.items())], 2)


def _offered(diagnosis: Diagnosis) -> str:
    return "a float model's gradients" if diagnosis.stand_in else diagnosis.offers
