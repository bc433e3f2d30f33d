"""With no flags, the strong attacks give the verdict, at budgets where the model breaks."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import harness
from harness.analysis.units import format_eps
from harness.config.files import read_config
from harness.config.settings import Settings
from harness.planning.estimate import Estimate
from harness.protocol.presets import preset_stages
from tests.support import (
    KNOWN_RUN,
    counts,
    digits,
    exactly_robust,
    first,
    linear_model,
    measure,
    results_json,
    write_known,
)

pytestmark = pytest.mark.usefixtures("without_figures")


@pytest.fixture
def short_audit(monkeypatch):
    """Keep only the first stage of the audit, since the later ones take most of a run's time."""
    monkeypatch.setattr(
        "harness.protocol.attack_choice.preset_stages",
        lambda *asked: [stage for stage in preset_stages(*asked) if stage.audit_stage <= 1],
    )


def by_brightness():
    """Return a model that breaks at the distance of an image's mean value from 0.5."""
    layer = nn.Linear(12, 2)
    layer.weight.data = torch.tensor([[0.0] * 12, [10 / 12] * 12])
    layer.bias.data = torch.tensor([0.0, -5.0])
    return nn.Sequential(nn.Flatten(), layer)


def at_distances(distances):
    signs = np.resize([1, -1], len(distances))
    values = np.float32(0.5 + signs * np.array(distances))
    return np.broadcast_to(values[:, None, None, None], (len(values), 3, 2, 2)), (signs > 0) * 1


def budgets(results):
    return results.manifest.datasets[0].budgets


@pytest.mark.slow
def test_a_users_model_gets_the_exact_figure_with_no_flags():
    model, data = linear_model(), first(digits()["test"], 12)
    results = measure(model, data, preset=None)
    assert budgets(results) == [0.1, 0.3]
    assert counts(results) == [exactly_robust(model, *data, eps).sum() for eps in (0.1, 0.3)]
    assert len(results.audit) == 2
    assert read_config(results.path / "config.toml")["preset"] == "standard"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distances", "added"),
    [
        (np.linspace(0.1, 0.9, 8) / 255, ["0.5/255"]),
        (np.linspace(20, 50, 8) / 255, ["32/255", "64/255"]),
        (np.linspace(1.1, 11.1, 8) / 255, []),
    ],
)
@pytest.mark.usefixtures("short_audit")
def test_budgets_are_added_where_the_model_breaks(distances, added):
    results = measure(by_brightness(), at_distances(distances), preset=None)
    assert [*map(format_eps, results.manifest.datasets[0].found_budgets)] == added
    assert counts(results) == [(distances > eps).sum() for eps in budgets(results)]


@pytest.mark.usefixtures("short_audit")
def test_the_budget_search_ignores_a_plugin_that_shadows_its_attack():
    class Idle(harness.Attack):
        def perturb(self, task, eps):
            return task.images

    harness.register_attack("short-search", Idle)
    results = measure(by_brightness(), at_distances(np.linspace(0.1, 0.9, 8) / 255), preset=None)
    assert [*map(format_eps, results.manifest.datasets[0].found_budgets)] == ["0.5/255"]


def test_given_budgets_get_no_others():
    results = measure(by_brightness(), at_distances([0.001] * 4), preset=None, eps="8/255")
    assert budgets(results) == [8 / 255]


@pytest.mark.slow
@pytest.mark.usefixtures("short_audit")
def test_a_run_with_found_budgets_resumes_and_is_compared(cli):
    data, model = at_distances(np.linspace(0.1, 0.9, 8) / 255), by_brightness()
    before = budgets(measure(model, data, preset=None, out="a"))
    assert before[0] < 1 / 255
    model[1].bias.data[1] += 0.01  # These weights alone would call for other budgets.
    assert budgets(measure(model, data, preset=None, out="a")) == before
    measure(by_brightness(), data, preset="standard", eps="2/255 4/255 8/255", out="b")
    assert cli("compare a b").status == 0


@pytest.mark.usefixtures("short_audit")
def test_the_run_says_how_long_it_will_take_and_how_to_shorten_a_long_run(cli, monkeypatch):
    write_known()
    messages = cli(KNOWN_RUN).err
    assert messages.index("The attacks will take about") < messages.index("Audit")
    assert "--time-limit" not in messages
    an_hour = [Estimate("known", "model", "attacks", 3600)]
    monkeypatch.setattr("harness.planning.announcements.attack_times", lambda _: iter(an_hour))
    assert "--time-limit" in cli(KNOWN_RUN).err


def test_no_surrogate_is_trained_on_image_files(cli):
    for split in ("train", "test"):
        for index in range(4):
            (file := Path(f"data/{split}/{index % 2}/{index}.png")).parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.new("RGB", (2, 2), (60 + 130 * (index % 2),) * 3).save(file)
    results = measure(by_brightness(), "data", preset=None, eps=0.4)
    assert "fgsm-transfer" not in set(results.robustness["attack"])
    assert counts(results) == [0]


def test_a_preset_among_the_attacks_adds_up_with_them():
    settings = Settings.read({"attacks": ["standard", "pgd"]})
    assert (settings.preset, settings.attacks) == ("standard", ("pgd",))
    results = measure(by_brightness(), at_distances([0.1] * 2), attacks=["paper", "pgd"], eps=0.05)
    assert set(results.robustness["attack"]) == {"fgsm", "pgd", "worst-case"}
    with pytest.raises(harness.InputError, match="both named"):
        Settings.read({"attacks": ["standard"], "preset": "paper"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "attacks"),
    [("format = 1", {"fgsm"}), ('format = 1\npreset = "paper"\nattacks = "pgd"', {"pgd"})],
)
def test_a_config_of_format_1_repeats_its_run(cli, text, attacks):
    write_known()
    Path("old.toml").write_text(text)
    assert cli(KNOWN_RUN, "--config", "old.toml", "--out", "run").status == 0
    rows = results_json("run")["robustness"]
    assert {row["attack"] for row in rows} == {*attacks, "worst-case"}
    assert len({row["eps"] for row in rows}) == 31
