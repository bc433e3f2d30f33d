"""A series of checkpoints, from `--weights` with a pattern or with several files."""

from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness.config.files import read_config
from harness.config.settings import Settings
from harness.loading.checkpoints.series import MOST_CHECKPOINTS, file_or_series
from harness.loading.model_choice import find_sources
from harness.runtime.journal import Journal
from harness.runtime.progress import Messenger
from tests.support import (
    KNOWN_DATA,
    KNOWN_RUN,
    KNOWN_VALUES,
    counts,
    digits,
    known_model,
    linear_model,
    measure,
    record_files,
    results_json,
    write_known,
)

RUN = f"{KNOWN_RUN} --eps 0.05 --attacks fgsm --out run --weights"
OFFSETS = {"epoch=1": 0.605, "epoch=2": 0.495, "epoch=10": 0.445}


def save(name, offset=0.5):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"offset": torch.tensor(offset)}, name)


def robust(offset, eps=0.05):
    """The closed form for the known model, which thresholds an image's mean."""
    return int((np.where(KNOWN_DATA[1], 1, -1) * (KNOWN_VALUES - offset) > eps).sum())


def by_model(folder="run"):
    rows = results_json(folder)["robustness"]
    return [(row["model"], row["correct"]) for row in rows if row["attack"] == "worst-case"]


@pytest.fixture
def checkpoints():
    write_known()
    for name, offset in OFFSETS.items():
        save(f"ckpt/{name}.pt", offset)
    return [(f"known@{name}", robust(offset)) for name, offset in OFFSETS.items()]


@pytest.mark.parametrize(
    ("files", "pattern", "labels"),
    [
        (["c/e10.pt", "c/e2.pt", "c/E3.pt", "c/.e1.pt"], "c/*.pt", ["e2", "E3", "e10"]),
        (["c/s10/m.pth.tar", "c/s9/m.pth.tar"], "c/*/m.*", ["s9/m", "s10/m"]),
        (["c/s9/m.pt"], "c/**/*.pt", ["s9/m"]),
        (["c/a.pt", "c/a.pth"], "c/a.*", ["a.pt", "a.pth"]),
        (["c[1]/e1.pt", "c1/e2.pt"], "c[1]/e?.pt", ["e1"]),
    ],
)
def test_names_and_order(files, pattern, labels):
    for file in files:
        save(file)
    assert list(file_or_series("m", [Path(pattern)]).files) == [f"m@{label}" for label in labels]


@pytest.mark.parametrize("name", ["e[1].pt", "e*.pt", "e?.pt"])
def test_a_file_with_a_wildcard_in_its_name_is_that_file(name):
    save(name), save("e1.pt")
    assert file_or_series("m", [Path(name)]) == Path(name)


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
@pytest.mark.parametrize(
    "weights",
    ["ckpt/epoch=*.pt", "known=ckpt/*", "ckpt/epoch=1.pt ckpt/epoch=10.pt ckpt/epoch=2.pt"],
)
def test_each_checkpoint_is_evaluated(cli, checkpoints, weights):
    assert cli(f"{RUN} {weights}").status == 0
    assert by_model() == checkpoints


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_a_repeat_attacks_only_new_checkpoints_and_verify_finds_the_old(cli, checkpoints):
    command = f"{RUN} ckpt/*.pt --save-adversarial"
    cli(command)
    before = record_files("run")
    save("ckpt/epoch=11.pt", 0.295)
    verified = cli("verify run --plugin known.py")
    assert (verified.status, "epoch=10" in verified.out) == (0, True)
    assert cli(command).status == 0
    assert by_model() == [*checkpoints, ("known@epoch=11", robust(0.295))]
    assert before.items() < record_files("run").items()
    assert len(record_files("run")) == len(before) * 4 / 3


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_a_run_of_one_file_can_grow_into_a_series(cli, checkpoints):
    cli(f"{RUN} ckpt/epoch=1.pt")
    assert cli(f"{RUN} ckpt/epoch=1.pt ckpt/epoch=2.pt").status == 0
    assert by_model() == checkpoints[:2]


def test_a_series_is_not_the_default_surrogate(checkpoints):
    settings = Settings.read({"models": "cnn", "weights": "ckpt/*.pt"})
    journal = Journal(Messenger(quiet=True))
    _, (surrogate,) = find_sources(settings, {}, None, journal, plugin_failed=False)
    assert (surrogate.name, surrogate.weights) == ("cnn (surrogate)", None)


def test_a_pattern_in_a_config_file_is_relative_to_it():
    save("job[1]/ckpt/epoch=1.pt")
    Path("job[1]/run.toml").write_text('weights = { known = "ckpt/epoch=*.pt" }')
    weights = read_config(Path("job[1]/run.toml"))["weights"]
    assert weights == [f"known={Path.cwd()}/job[1]/ckpt/epoch=*.pt"]


@pytest.mark.slow
@pytest.mark.parametrize("stated", [{}, {"mean": {"m": 0}, "std": {"m": 1 / 255}}])
def test_all_get_the_preprocessing_that_suits_the_last(stated):
    model, data = linear_model(), digits()["test"]
    expected = counts(measure(model, data, eps=0.02, attacks="fgsm"))
    state = {name: value.clone() for name, value in model.state_dict().items()}
    state["1.weight"] /= 255  # The network now expects pixels from 0 to 255.
    torch.save(state | {"1.bias": 50 * torch.eye(10)[0]}, "e1.pt")  # This one always answers 0.
    torch.save(state, "e2.pt")
    options = {"eps": 0.02, "attacks": "fgsm", "out": "run"} | stated
    # The trial chooses a normalisation for a file, and takes a module's input to be in [0, 1].
    torch.export.save(torch.export.export(model.eval(), (torch.zeros(50, 1, 12, 12),)), "m.pt2")
    results = measure("m.pt2", data, weights={"m": ["e2.pt", "e1.pt"]}, **options)
    first, last = results.manifest.entries
    assert first.preprocessing
    assert first.preprocessing == last.preprocessing
    assert (bool(first.trial), "--std" in last.trial) == (False, not stated)
    assert counts(results, model="m@e2") == expected
    assert [text[:8] for text in read_config(Path("run/config.toml"))["std"]] == ["m=0.0039"]

    before = record_files("run")
    torch.save(state, "e3.pt")
    measure("m.pt2", data, weights="e*.pt", **options)
    assert before.items() < record_files("run").items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "none/*.pt"}, r"none/\*.pt matches no file"),
        ({"weights": "epoch=*.pt"}, r"epoch=\*.pt matches no file"),
        ({"weights": "e*.pt"}, f"more than {MOST_CHECKPOINTS} checkpoints"),
        ({"weights": {"m": []}}, "at least one file"),
        ({"weights": "m=e1?.pt", "surrogate": "m"}, "Give a surrogate one file"),
    ],
)
def test_refusals(options, message):
    for epoch in range(MOST_CHECKPOINTS + 1):
        Path(f"e{epoch}.pt").touch()
    with pytest.raises(harness.InputError, match=message):
        measure(known_model(), KNOWN_DATA, **options)
