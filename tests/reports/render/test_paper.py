"""Tests of the files that go into a paper."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch

import harness
from harness.core.registry import ATTACKS
from harness.reports.document import BestCell, Table
from harness.reports.render.latex import escape_latex, latex_table
from harness.reports.sections import methods
from tests.support import digits, measure

pytestmark = pytest.mark.slow


def test_latex_is_booktabs_with_everything_escaped():
    rows = [["a_b&$x$", "9% (1–2)"], ["[é猫--", BestCell("9.5% ± 0.1")]]
    assert latex_table(Table("t", "Caption", ["Model", "ε = 0.3 σ"], rows)).splitlines()[1:] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Model & $\varepsilon$ = 0.3 $\sigma$ \\",
        r"\midrule",
        r"a\_b\&\$x\$ & 9\% (1--2) \\",
        r"{[}\'{e}(U+732B)-{}- & \textbf{9.5\%} $\pm$ 0.1 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert escape_latex("ℓ∞ and ℓ2") == r"$\ell_\infty$ and $\ell_2$"


def test_a_crowded_table_keeps_each_figure_level_with_its_model():
    table = Table("t", "Caption", ["Model", *["ε = 0.3 pixel units"] * 5], [["a", *["9% ± 1"] * 5]])
    header, row = (line.split(" & ") for line in latex_table(table).splitlines() if " & " in line)
    assert re.fullmatch(r"\\begin\{tabular\}\[b\].* = 0.3 \\\\.* pixel units.*", header[1])
    assert re.fullmatch(r"\\begin\{tabular\}\[t\].*9\\% \\\\.* 1\\end\{tabular\}", row[1])


def test_a_long_name_breaks_between_its_options_and_a_footnote_is_printed():
    header = ["Model", *["multi-target:restarts=1,steps=36†"] * 9]
    table = Table("t", "Caption", header, [["m", *["1.0"] * 9]], footnote="† is cumulative.")
    printed = latex_table(table).partition("\n")[2]
    assert printed.count("restarts=1,") == printed.count("steps=36") == 9
    assert "is cumulative." in printed


def test_a_table_in_parts_has_each_column_once_and_the_names_in_every_part():
    header = ["Model", *(f"c{i}" for i in range(30))]
    table = Table("t", "Caption", header, [["name", *(f"{i}.5" for i in range(30))]])
    lines = [line[:-3].split(" & ") for line in latex_table(table).splitlines() if " & " in line]
    assert len(lines) > 2
    for whole, parts in ((header, lines[::2]), (table.rows[0], lines[1::2])):
        assert {part[0] for part in parts} == {whole[0]}
        assert [cell for part in parts for cell in part[1:]] == whole[1:]


@pytest.mark.parametrize("name", ["wide", "joint"])
def test_every_table_fits_the_page_and_the_methods_compile_as_they_are(reports, name):
    if not shutil.which("pdflatex") and not os.environ.get("CI"):
        pytest.skip("needs pdflatex on PATH")
    run = shutil.copytree(reports / name, Path("run"))
    tables = [f.relative_to(run) for f in sorted(run.glob("tables/*.tex"))]
    measured = r"\sbox0{\input{FILE}}\ifdim\wd0>\linewidth\errmessage{FILE is \the\wd0}\fi\box0"
    inputs = "\n\n".join([r"\input{methods}", *(measured.replace("FILE", str(t)) for t in tables)])
    assert len(tables) > 10
    Path("run/paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        + inputs
        + r"\bibliographystyle{plain}\bibliography{methods}\end{document}"
    )
    latex = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"]
    for command in (latex, ["bibtex", "paper"], latex, latex):
        done = subprocess.run(command, cwd=run, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stdout[-1500:]
    assert "undefined" not in done.stdout
    assert "Warning--" not in Path("run/paper.blg").read_text()


def test_models_are_rows_and_the_best_of_each_column_is_bold(reports, results_of):
    results = results_of("joint")
    union = results.robustness.query("dataset == 'one' and threat == 'union'")
    lines = (reports / "joint/tables/by-threat-one.tex").read_text().splitlines()
    header, *rows = [line.removesuffix(r" \\").split(" & ") for line in lines if " & " in line][:3]
    assert [row[0] for row in rows] == ["good", "worn"]
    cells = [row[header.index("union")] for row in rows]
    assert union["accuracy"].nunique() == 2
    for cell, (accuracy, low) in zip(cells, union[["accuracy", "low"]].to_numpy(), strict=True):
        assert f"{100 * accuracy:.1f}\\%" in cell
        assert f"({100 * low:.1f}--" in cell
        assert ("textbf" in cell) == (accuracy == union["accuracy"].max())
    table = pd.read_csv(reports / "joint/tables/by-attack-one-linf.csv")
    assert [*table] == ["Model", "ε", "Clean", "fgsm", "solver†", "Worst case", "Certified"]


def test_the_methods_state_this_run(reports):
    text = " ".join((reports / "joint/methods.tex").read_text().split())
    for words in (
        f"good and worn with advharness {harness.__version__}",
        "all 70 test images of one and all 70 test images of two",
        r"$\varepsilon$ is 0.03 and 0.1 pixel units",
        r"$\varepsilon$ is 20 degrees",
        r"Under $\ell_2$ we ran fgsm (loss=cross-entropy)~\cite{goodfellow2015explaining",
        "severities 1 and 3",
        r"branch and bound with cutting planes~\cite{wang2021beta,anderson2020strong}",
    ):
        assert words in text
    cited = {key for keys in re.findall(r"\\cite\{(.*?)\}", text) for key in keys.split(",")}
    assert set(re.findall(r"@\w+\{(\w+)", (reports / "joint/methods.bib").read_text())) == cited


def test_the_methods_name_own_weights_and_preprocessing(reports):
    results = harness.load(reports / "joint")
    manifest = results.manifest
    manifest.settings["weights"] = ["worn=some/folder/best.pt"]
    for entry in manifest.entries:
        entry.preprocessing = "resized to 16 (--image-size)" * (entry.model == "worn")
    text = methods.paragraph(results)
    assert "worn had the weights in best.pt." in text
    assert "preprocessing for worn on one and worn on two was: resized to 16." in text


def test_the_methods_name_adversarial_training_bpda_and_the_images_of_each_figure():
    class Defended(harness.ModelAdapter):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.layer = torch.nn.Linear(144, 10)

        def forward(self, images):
            return self.layer(images.flatten(1))

        def recipe(self):
            return harness.Recipe(epochs=1, adversarial_eps=0.05)

    harness.register_model("defended", Defended)
    options = {"attacks": "pgd:steps=2", "eps": 0.1, "samples": 30, "detectors": "squeezing"}
    results = measure("defended", digits(), **options)
    text = methods.paragraph(results)
    assert "for 1 epoch of adversarial training with PGD at ℓ∞ ε = 0.05" in text
    assert "Accuracies and AUCs are over 30 images, and the rates at a threshold over 30." in text
    assert "BPDA" not in text
    results.manifest.entries[0].diagnosis.uses_bpda = True
    assert "identity on the backward pass (BPDA)" in methods.paragraph(results)


def test_every_built_in_attack_has_its_work_in_the_bibliography():
    known = (Path(methods.__file__).parents[1] / "templates/references.bib").read_text()
    lists = [keys for works in methods.CITATIONS.values() for keys in works.values()]
    assert all(f"{{{key},\n" in known for keys in lists for key in keys.split(","))
    names = {entry.name.partition(":")[0] for entry in ATTACKS.entries.values()}
    ours = {"noise", "corrupt", "patch-pgd", "short-search", "shrinking-pgd"}
    assert names - set(methods.CITATIONS["attack"]) == ours


def test_hostile_names_start_no_formula_and_pick_no_path(reports):
    for table in reports.glob("wide/tables/*.csv"):
        assert "=1+1" not in pd.read_csv(table, header=None, dtype=str).to_numpy()
    assert "'=1+1" in pd.read_csv(reports / "wide/tables/images.csv")["class"].tolist()
    assert len(list(reports.glob("wide/figures/gallery-*.png"))) == 12
    assert sum(each.is_dir() for each in reports.iterdir()) == 4
