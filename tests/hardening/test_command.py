"""`harden` from end to end: its files, its report, and the commands around it."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import harness
from harness.analysis.statistics import paired
from harness.hardening import losses, validation
from tests.hardening.conftest import small_network, trained_network
from tests.models.hubs.test_hub_preprocessing import load
from tests.models.hubs.test_lora import tuned
from tests.support import Wrapped, digits, exactly_robust, first, linear_model, results_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_steps", "few_queries")]
SHORT = "--eps 0.1 --epochs 2 --samples 20 --surrogate net"


def test_the_report_gives_the_exact_gain_of_a_linear_model():
    original, test = linear_model().train(), first(digits()["test"], 100)
    state = {key: value.clone() for key, value in original.state_dict().items()}
    data = digits() | {"test": test}
    results = harness.harden({"m": original}, data, eps=0.1, epochs=8, out="run", quiet=True)
    torch.testing.assert_close(original.state_dict(), state, rtol=0, atol=0)
    assert original.training
    torch.testing.assert_close(results.model.state_dict(), load_file("run/hardened.safetensors"))
    before, after = (exactly_robust(model, *test, 0.1) for model in (original, results.model))
    worst = results.robustness.query("attack == 'worst-case'").set_index("model")["correct"]
    assert worst.to_dict() == {"m": before.sum(), "m-hardened": after.sum()}
    gain = paired(after, before)
    sentence = (
        f"hardening raised the robust accuracy from {before.mean():.1%} to {after.mean():.1%} "
        f"({100 * gain.difference:+.1f} points, 95% interval {100 * gain.low:+.1f} to"
    )
    for name in ("report.md", "summary.md"):
        assert sentence in Path("run", name).read_text()
    threes = test[1] == 3
    (row,) = (
        r
        for r in Path("run/report.md").read_text().splitlines()
        if "points" not in r and r.startswith("| 3 ") and " to " in r
    )
    assert [f"{x[threes].mean():.1%}" for x in (before, after)] == [
        c.strip() for c in row.split("|")[6:8]
    ]
    assert "We made m-hardened from m by single-step adversarial" in " ".join(
        Path("run/methods.tex").read_text().split()
    )
    assert "wong2020fast" in Path("run/methods.bib").read_text()
    assert Path("run/figures/hardening-curves.pdf").exists()
    assert harness.load("run").manifest.hardening == results.manifest.hardening
    assert results_json("run")["hardening"]["budgets"] == {"linf": 0.1}


def test_the_command_that_a_bad_verdict_prints_leads_to_a_gate_that_passes(cli, files):
    harness.register_model("other", lambda dataset: small_network())
    line = files.replace("net", "other net").replace("best", "net=best")
    verdict = cli(f"evaluate {line} --eps 0.15 --samples 60 --attacks pgd --out first").out
    (command,) = (text for text in verdict.splitlines() if "harness harden" in text)
    assert cli("", *shlex.split(command)[3:], "--surrogate", "net", "--out", "run").status == 0
    small_network().load_state_dict(load_file("run/hardened.safetensors"))
    assert cli("gate run --min-accuracy 20%").status == 0
    assert cli("gate run --min-accuracy 20% --models net").status == 1
    assert "harness harden" not in Path("run/report.md").read_text()


def test_the_call_that_a_bad_verdict_prints_in_python_loads_the_same_model(files):
    options = {"weights": "best.pt", "mean": 0.01, "std": 0.9, "samples": 20}
    first_run = harness.evaluate(small_network(), digits(), eps=0.2, attacks="fgsm", **options)
    (call,) = re.findall(
        r"^harness.harden.*", first_run.report.with_suffix(".md").read_text(), re.MULTILINE
    )
    names = {"harness": harness, "model": small_network(), "data": digits()}
    second_run = eval(f"{call[:-1]}, quick=True, samples=8, surrogate='Sequential')", names)
    first_hash, second_hash = (
        run.manifest.entries[0].weights_hash for run in (first_run, second_run)
    )
    assert first_hash == second_hash


def test_a_good_verdict_suggests_no_hardening(cli, files):
    assert "harden" not in cli(f"evaluate {files} --eps 0.01 --samples 20 --attacks pgd").out


@pytest.mark.usefixtures("without_figures")
def test_a_folder_is_resumed_extended_and_never_overwritten(cli, files):
    line, weights = (
        f"harden {files} {SHORT} --save-adversarial --out run",
        Path("run/hardened.safetensors"),
    )
    assert cli(line).status == 0
    content = weights.read_bytes()
    assert "finished already" in cli(f"{line} --time-limit 1h").err
    assert "net-hardened" in cli("verify run").out
    assert cli("verify run").status == 0
    assert cli("evaluate --config run/config.toml --out run --eps 0.05 0.1").status == 0
    assert len(harness.load("run").robustness.query("attack == 'worst-case'")) == 4
    line += " --eps 0.05"
    cli(f"{line} --method trades").refused("different hardening", "--method is auto")
    cli(line.replace("best.pt", str(weights)) + " --fresh").refused("its own input")
    assert weights.read_bytes() == content
    assert cli(f"{line} --method trades --fresh").status == 0
    assert [file.read_bytes() for file in Path("run/superseded").glob("*.safetensors")] == [content]

    torch.save(small_network().state_dict(), "best.pt")
    cli(f"evaluate {files} --hardened {weights}").refused("other weights")
    cli(f"evaluate {files} --hardened best.pt").refused("not written by harden")


@pytest.mark.usefixtures("without_figures")
def test_preprocessing_and_class_names_stay_with_the_weights(cli, files):
    """The network takes (x − 0.5) / 0.25."""
    network = trained_network()
    with torch.no_grad():
        network[0].bias += 0.5 * network[0].weight.sum((1, 2, 3))
        network[0].weight *= 0.25
    state, names = network.state_dict(), [f"digit {digit}" for digit in range(10)]
    torch.save({"state_dict": state, "mean": [0.5], "std": [0.25], "classes": names}, "best.pt")
    Path("options.toml").write_text('method = "fast"\nmax-clean-loss = "20%"')
    assert cli(f"harden {files} {SHORT} --config options.toml --out run").status == 0
    results = harness.load("run")
    assert results.manifest.hardening.plan.method == "fast"
    assert results.manifest.hardening.request["max_clean_loss"] == 0.2
    assert results.manifest.hardening.kept
    assert results.clean["accuracy"].min() > 0.8
    alone = files.replace("best.pt", "run/hardened.safetensors")
    assert cli(f"evaluate {alone} --attacks none --samples 20 --out alone").status == 0
    (entry,) = harness.load("alone").manifest.entries
    assert entry.weights_hash == results.manifest.entries[1].weights_hash
    assert entry.class_names == names


@pytest.mark.usefixtures("without_figures")
def test_certified_training_is_certified_unasked():
    options = {"eps": 0.05, "method": "certified", "epochs": 6, "samples": 30, "quiet": True}
    results = harness.harden(trained_network(), digits(), surrogate=linear_model(), **options)
    before, after = results.certified["accuracy"]
    assert after > max(before, 0.6)


def test_a_hardening_that_gains_nothing_says_so(cli, files, monkeypatch):
    monkeypatch.setattr(
        "harness.hardening.loop.make_optimisers",
        lambda model, weights, *_, **__: [torch.optim.Adam(weights, maximize=True)],
    )
    assert "Hardening gained nothing" in cli(f"harden {files} {SHORT} --out run").out
    torch.testing.assert_close(load_file("run/hardened.safetensors"), torch.load("best.pt"))


def test_catastrophic_overfitting_ends_with_a_robust_model_and_is_reported(cli, files, monkeypatch):
    """The single step is made useless, as an overfitted model makes it."""
    usual = losses.step_sizes
    for module in (losses, validation):
        monkeypatch.setattr(module, "step_sizes", lambda steps: [0] if steps == 1 else usual(steps))
    printed = cli(f"harden {files} --eps 0.1 --method fast --samples 60 --surrogate net --out run")
    for text in (printed.err, printed.out, Path("run/report.md").read_text()):
        assert "there was catastrophic overfitting" in text
        assert "weights, and on with an attack of 3 steps" in text
    before, after = harness.load("run").robustness.query("attack == 'worst-case'")["accuracy"]
    assert after > 0.5 > 2 * before


@pytest.mark.parametrize(
    ("model", "data", "options", "words"),
    [
        (lambda x: x.reshape(len(x), -1)[:, :10], None, {}, "no torch weights"),
        (Wrapped(linear_model(), lambda net, x: net(x.round())), None, {}, "harness.bpda"),
        (linear_model(), digits()["test"], {}, "no training images"),
        ([linear_model(), linear_model()], None, {}, "one model"),
        (linear_model(), None, {"eps": 0}, "nothing to harden"),
        (linear_model(), None, {"threats": "fog"}, "threat with an attacker"),
        (linear_model(), None, {"threats": "l2:1", "method": "certified"}, "linf alone"),
        (
            nn.Sequential(linear_model(), nn.GELU(), nn.Linear(10, 10)),
            None,
            {"method": "certified"},
            "gelu",
        ),
        (linear_model(), None, {"max_clean_loss": 3}, "3% or 0.03"),
        (linear_model(), None, {"target": 3}, "takes no --target"),
        (linear_model(), None, {"metod": "pgd"}, "Did you mean 'method'"),
    ],
)
def test_refusals_come_before_anything_is_written(model, data, options, words):
    with pytest.raises(harness.InputError, match=words):
        harness.harden(model, data or digits(), out="run", quiet=True, **options)
    assert not Path("run").exists()


def test_an_export_is_refused(cli, files):
    torch.export.save(torch.export.export(linear_model(), (torch.rand(2, 1, 12, 12),)), "m.pt2")
    cli("harden --models m.pt2 --dataset data.npz").refused("an export", "torch model")
    assert (
        "harden"
        not in cli(
            "evaluate --models m.pt2 --dataset data.npz --attacks fgsm --eps 0.3 --samples 20"
        ).out
    )


def test_an_adapter_gets_the_keys_of_the_checkpoint_that_it_was_given(train_only, files):
    class Adapter(harness.ModelAdapter):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.inner = small_network()

        def forward(self, images):
            return self.inner(images)

    harness.register_model("adapter", Adapter)
    _, weights = train_only("adapter", weights="best.pt", eps=0.1, epochs=1)
    assert weights.keys() == torch.load("best.pt").keys()


@pytest.mark.parametrize("kind", ["transformers", "lora", "timm"])
def test_a_saved_folder_gives_a_folder_of_its_kind(train_only, kind):
    if kind == "timm":
        network = timm.create_model("test_resnet", num_classes=2)
        network.pretrained_cfg |= {"input_size": (3, 32, 32), "test_input_size": (3, 32, 32)}
        timm.models._hub.save_for_hf(network, "saved")
    else:
        tuned()
    folder, classes = ("tuned", 3) if kind == "lora" else ("saved", 2)
    labels = np.arange(90) % classes
    images = np.random.default_rng(0).random((90, 3, 32, 32), np.float32) / 4
    images[np.arange(90), labels] += 0.7
    data = {"train": (images[:80], labels[:80]), "test": (images[80:], labels[80:])}
    record, weights = train_only(f"./{folder}", data, eps=0.01, epochs=4)
    assert record.kept or kind == "lora"  # That adapter's huge weights hardly learn.
    if kind == "timm":
        saved = timm.create_model("local-dir:run/hardened", pretrained=True)
    else:
        saved = transformers.AutoModelForImageClassification.from_pretrained("run/hardened")
    torch.testing.assert_close(saved.state_dict(), weights)
    assert load("run/hardened").preprocessing == load(folder).preprocessing
