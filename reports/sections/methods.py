"""Writes the methods paragraph for a paper, with the works that it cites."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import starmap
from pathlib import Path

from harness.analysis.results import Results
from harness.analysis.units import Units, format_eps
from harness.config.settings import stored_surrogates
from harness.core.code_hash import BUILT_IN
from harness.core.registry import without_options
from harness.core.traits import Kind
from harness.records.completeness import gaps
from harness.records.manifest import AUDIT_SIZE, AttackEntry, DatasetEntry, Manifest, ModelEntry
from harness.records.schema import CALIBRATION, RESERVED_ATTACKS
from harness.reports.render.formatting import listing, plural
from harness.reports.render.latex import escape_latex
from harness.reports.sections import hardening_methods
from harness.reports.view import counting_rule

_MOST_LISTED_BUDGETS = 6
"""A longer list of budgets is given as a range. The limit is our choice."""
_CITATION = "\x01{}\x01"
"""Citation keys go between these marks, which `_cited` removes from any name."""
CITATIONS = {
    "attack": {
        **dict.fromkeys(("fgsm", "fgsm-transfer"), "goodfellow2015explaining"),
        **dict.fromkeys(("apgd", "autoattack"), "croce2020reliable"),
        **dict.fromkeys(("sparse-rs", "patch-rs"), "croce2022sparse"),
        "pgd": "madry2018towards",
        **dict.fromkeys(("multi-loss", "short-multi-loss"), "croce2024towards"),
        "universal": "shafahi2020universal,brown2017adversarial",
        **dict.fromkeys(("short-bpda", "auto-bpda"), "athalye2018obfuscated"),
        "multi-target": "gowal2019alternative",
        "fab-fmn": "croce2020minimally,pintor2021fast",
        "pgd-transfer": "dong2018boosting",
        "fab": "croce2020minimally",
        "square": "andriushchenko2020square",
        "finite-difference": "chen2017zoo",
        "rays": "chen2020rays",
        "hop-skip-jump": "chen2020hopskipjump",
        "min-norm": "pintor2021fast",
        "sigma-zero": "cina2025sigma",
        "adaptive": "bryniarski2021evading",
        "grid": "engstrom2019exploring",
        "art": "nicolae2018art",
        "foolbox": "rauber2020foolbox",
    },
    "model": {
        **dict.fromkeys(("kcn", "kcn-gp"), "killian2019kernelized"),
        "capsnet": "sabour2017dynamic,killian2019kernelized",
        "capsnet-sabour": "sabour2017dynamic",
        "cnn-adv": "madry2018towards",
    },
    "data": {
        **dict.fromkeys(("cifar10", "cifar10-kcn"), "krizhevsky2009learning"),
        "mnist": "lecun1998gradient",
        "fashion-mnist": "xiao2017fashion",
        "svhn": "netzer2011reading",
        "digits": "alpaydin1998optical",
    },
    "threat": {"l1": "croce2021mind"},
    "detector": {"squeezing": "xu2018feature", "mahalanobis": "lee2018simple"},
}
"""The keys in `templates/references.bib` to cite for each built-in name, by its kind."""
_UNPUBLISHED = {
    "short-search": "a targeted gradient attack on the other classes, in runs of ten steps",
    "short-multi-loss": "ten steps of PGD with momentum, on a loss that suits the task",
}
_VARIANTS: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys(("multi-target", "fab-fmn", "square", "min-norm", "rays", "hop-skip-jump")),
    **dict.fromkeys(("sigma-zero", "sparse-rs", "patch-rs", "universal")),
    **dict.fromkeys(("multi-loss", "short-multi-loss")),
    "apgd": ("l1",),
    "fab": (),
}
"""The threats under which each attack departs from its paper, or None for all threats. The attack's
own file lists the departures. Up to format 5, each of these departed under all threats."""
_CERTIFIERS = {
    "linear": ("linear bounds with optimised slopes", "zhang2018efficient,xu2021fast"),
    "branch-and-bound": ("branch and bound with cutting planes", "wang2021beta,anderson2020strong"),
    "milp": ("mixed-integer programming", "tjeng2019evaluating"),
    "smoothing": ("randomised smoothing", "cohen2019certified"),
}


def paragraph(results: Results) -> str:
    """Return the paragraph as plain text, without citations."""
    return re.sub(" ?\x01.*?\x01", "", _marked_paragraph(results))


def files(results: Results) -> dict[str, str]:
    """Return the paragraph as LaTeX, and the BibTeX entries that it cites."""
    parts = _marked_paragraph(results).split("\x01")
    latex = ""
    for i, part in enumerate(parts):  # Text and citation keys alternate.
        space = " " if part.startswith(" ") else ""
        latex += rf"~\cite{{{part}}}" if i % 2 else space + escape_latex(part)
    cited = {key for part in parts[1::2] for key in part.split(",")}
    known = (Path(__file__).parents[1] / "templates/references.bib").read_text("utf-8")
    known = known.replace("VERSION", results.manifest.versions["advharness"])
    entries = (bib for bib in known.strip().split("\n\n") if re.split("[{,]", bib)[1] in cited)
    lines = textwrap.fill(latex, 100, break_long_words=False, break_on_hyphens=False)
    return {"methods.tex": f"{lines}\n", "methods.bib": "\n\n".join(entries) + "\n"}


def _marked_paragraph(results: Results) -> str:
    setting = (
        _models,
        partial(hardening_methods.sentences, cite=_cited),
        _inputs,
        _images,
        _threats,
        _attacks,
        _audit,
        _rounded_copies,
        _gradients,
    )
    sentences = [sentence for part in setting for sentence in part(results.manifest)]
    sentences += _scoring(results)
    return " ".join([*sentences, *_certificates(results.manifest), *_caveats(results.manifest)])


def _cited(text: str, keys: str | None) -> str:
    return text.replace("\x01", "") + (_CITATION.format(keys) if keys else "")


def _models(manifest: Manifest) -> Iterator[str]:
    def model(entry: ModelEntry) -> str:
        is_ours = entry.code_hash == BUILT_IN
        keys = CITATIONS["model"].get(without_options(entry.model))
        return _cited(entry.model, keys if is_ours else None)

    first_seeds = {e.model: e for e in manifest.distinct_models if e.model in manifest.models}
    versions = dict(manifest.versions)
    harness = _cited(f"advharness {versions.pop('advharness')}", "advharness")
    if not any(name.startswith("kcn") for name in first_seeds):
        versions.pop("gpytorch", None)
    others = ", ".join(f"{name} {version}" for name, version in versions.items())
    yield (
        f"We evaluated {listing(map(model, first_seeds.values()), None)} with {harness} ({others}; "
        f"{manifest.device})."
    )
    for data in manifest.distinct_datasets:
        entries = (entry for entry in manifest.distinct_models if entry.dataset == data.name)
        trained = [entry for entry in entries if entry.history and not entry.smoothing]
        if trainings := [_training(entry) for entry in trained if entry.model in first_seeds]:
            seeds = sorted({entry.seed for entry in trained})
            times = f"once, with the seed {seeds[0]}"
            if len(seeds) > 1:
                times = f"with each of the seeds {listing(seeds, None)}"
            yield f"On {data.name} we trained {listing(trainings, None)}, {times}."


def _training(entry: ModelEntry) -> str:
    text = f"{entry.model} for {plural(len(entry.history), 'epoch')}"
    if entry.adversarial_eps:
        training = _cited("adversarial training", "madry2018towards")
        text += f" of {training} with PGD at ℓ∞ ε = {format_eps(entry.adversarial_eps)}"
    return text


def _inputs(manifest: Manifest) -> Iterator[str]:
    """Name the user's own weights, and each model's preprocessing."""
    for model in manifest.models:
        for given in manifest.settings.get("weights", ()):
            if given.startswith(f"{model}="):
                yield f"{model} had the weights in {Path(given.removeprefix(f'{model}=')).name}."
    for model, files in manifest.series.items():
        yield f"We evaluated {plural(len(files), 'checkpoint')} of {model} on the same images."
    sharing: dict[str, dict[str, None]] = {}
    for entry in manifest.distinct_models:
        if entry.model in manifest.models and entry.preprocessing and not entry.smoothing:
            on = f" on {entry.dataset}" if len(manifest.distinct_datasets) > 1 else ""
            # The command-line flags in brackets are removed, since a paper does not need them.
            steps = re.sub(r" \(--[^)]*\)", "", entry.preprocessing)
            sharing.setdefault(steps, {})[(manifest.series_of(entry.model) or entry.model) + on] = (
                None
            )
    for steps, models in sharing.items():
        yield f"The preprocessing for {listing(models, None)} was: {steps}."


def _images(manifest: Manifest) -> Iterator[str]:
    def images(data: DatasetEntry) -> str:
        # A user's own data is given as a path, so it gets no citation even if it is called mnist.
        is_named = data.name in manifest.settings.get("dataset", ())
        name = _cited(data.name, CITATIONS["data"].get(data.name) if is_named else None)
        whole = f"{data.test_images:,} test images of {name}"
        if data.evaluated == data.test_images:
            return f"all {whole}"
        return f"a random {data.evaluated:,} (seed {manifest.seed}) of the {whole}"

    yield f"We used {listing(map(images, manifest.distinct_datasets), None)}."
    if manifest.has_paper_run:
        most = manifest.settings.get("samples") or manifest.settings.get("quick")
        yield (
            f"The KCN paper's tables and FGSM curves are of {'a sample of the' if most else 'all'} "
            "test images, at 31 budgets from 0 to 1 standard deviation."
        )


def _threats(manifest: Manifest) -> Iterator[str]:
    def budgets(name: str) -> str:
        texts: dict[str, list[str]] = {}
        for data in (data for data in manifest.datasets if data.threat == name):
            values = [*map(format_eps, data.budgets)]
            listed = listing(values, None)
            if len(values) > _MOST_LISTED_BUDGETS:
                listed = f"{len(values)} values from {values[0]} to {values[-1]}"
            text = f"{listed} {Units.from_run(manifest, data).name}".strip()
            texts.setdefault(text, []).append(data.name)
        if len(texts) == 1:
            return next(iter(texts))
        return "; ".join(f"{text} on {listing(datasets)}" for text, datasets in texts.items())

    if not (manifest.attacks or any(entry.certificates for entry in manifest.entries)):
        return
    adversarial = {name: threat for name, threat in manifest.threats.items() if threat.adversarial}
    for name, threat in adversarial.items():
        label = _cited(
            threat.label, CITATIONS["threat"].get(name) if threat.has_own_preset else None
        )
        yield (
            f"Under the threat model {label}, the attacker may {threat.description.rstrip('.')}, "
            f"where ε is {budgets(name)}."
        )
        if any(data.found_budgets for data in manifest.datasets if data.threat == name):
            yield "Budgets beyond the usual ones were added where a short attack broke the model."
    if adversarial:
        goal = {None: "any wrong class", "random": "a random wrong class for each image"}
        aim = goal.get(manifest.target, f"the class {manifest.target}")
        if not manifest.scoring.has_one_class:
            aim = f"to make the model {manifest.scoring.goal}"
        yield (
            "Pixel values lie in [0, 1], before any normalisation, and the attacker's goal is "
            f"{aim}."
        )
    if others := {n: threat for n, threat in manifest.threats.items() if not threat.adversarial}:
        labels = (f"the fifteen common {t.group}" if t.group else n for n, t in others.items())
        names = listing(dict.fromkeys(labels), None)
        is_common = all(threat.has_own_preset for threat in others.values())
        severities = "; ".join(dict.fromkeys(map(budgets, others)))
        yield (
            f"We also applied {_cited(names, 'hendrycks2019benchmarking' if is_common else None)} "
            f"at the severities {severities}."
        )


def _attacks_that_ran(entries: Iterable[ModelEntry]) -> list[tuple[str, AttackEntry]]:
    """Return the attacks, except unattacked passes and those of an audit that had no time."""
    return [
        (name, attack)
        for entry in entries
        for name, attack in entry.attacks.items()
        if name not in RESERVED_ATTACKS and not (attack.audit_stage and entry.audit_size == 0)
    ]


def _attack_with_options(name: str, entry: AttackEntry) -> str:
    method, _, given = name.partition(":")
    options = ", ".join(
        f"{key}={value}"
        for key, value in entry.options.items()
        if value is not None and value is not False and f"{key}=" not in given
    )
    keys = CITATIONS["attack"].get(method) if entry.is_built_in else None
    return _cited(f"{name} ({options})" if options else name, keys)


def _attacks(manifest: Manifest) -> Iterator[str]:
    is_staged = False
    for name, threat in ((n, t) for n, t in manifest.threats.items() if t.adversarial):
        entries = [entry for entry in manifest.entries if entry.threat == name]
        ran = dict(_attacks_that_ran(entries))
        is_staged |= any(attack.after is not None for attack in ran.values())
        under = f"Under {threat.label} we" if len(manifest.threats) > 1 else "We"
        if ran:
            yield f"{under} ran {listing(starmap(_attack_with_options, ran.items()), None)}."
        if some := [a for a in ran if any(a not in entry.attacks for entry in entries)]:
            yield (
                f"Of these, {listing(some, None)} ran only on the models that called for "
                f"{'them' if len(some) > 1 else 'it'}."
            )
    ours = [name for name, attack in _attacks_that_ran(manifest.entries) if attack.is_built_in]
    yield from (f"{name} is {what}." for name, what in _UNPUBLISHED.items() if name in ours)
    yield from _added_attacks(manifest)
    is_old = any(entry.draws is None for entry in manifest.entries)
    if varied := dict.fromkeys(_variants(manifest, is_old=is_old)):
        yield (
            f"The implementation differs from the cited work for {listing(varied, None)}, as "
            "listed in the source of advharness."
        )
    ran_all = [attack for entry in manifest.entries for attack in entry.attacks.values()]
    if any(attack.traits.uses("surrogate") for attack in ran_all):
        names = [Path(text).name for text in stored_surrogates(manifest.settings)]
        kind = "an ensemble of the surrogates" if len(names) > 1 else "the surrogate"
        yield f"Transfer attacks used {kind} {listing(names, None)}."
    may_give_up = (attack for attack in ran_all if is_old or not attack.is_built_in)
    if any(attack.options.get("exhaustive") is False for attack in may_give_up):
        yield (
            "Steps, targets and queries are upper limits: a run ends early on an image that is far "
            "from being broken."
        )
    if any(None in attack.options.values() for attack in ran_all):
        yield "Settings that are not named here are the defaults of advharness."
    if is_staged:
        yield "Later attacks ran only on the images that earlier ones had not broken."
    if most := manifest.settings.get("max_queries"):
        yield f"A black box got at most {most:,} queries."


def _added_attacks(manifest: Manifest) -> Iterator[str]:
    """Say which models got attacks on scores because their gradients were missing."""

    def got_more(entry: ModelEntry) -> bool:
        images, attacks = manifest.dataset(entry.dataset, entry.threat).evaluated, entry.attacks
        observed = any(attack.observed.lacks_gradients(images) for attack in attacks.values())
        has_queries = any(attack.traits.kind is Kind.QUERY for attack in attacks.values())
        lacked = observed or entry.diagnosis.lacks_gradients
        return lacked and has_queries and not entry.diagnosis.is_black_box

    if names := dict.fromkeys(entry.model for entry in manifest.entries if got_more(entry)):
        yield (
            f"Gradients of {listing(names, None)} were missing or unusable, so the attacks "
            "included gradient-free ones."
        )


def _variants(manifest: Manifest, *, is_old: bool) -> Iterator[str]:
    for entry in manifest.entries:
        ran = _attacks_that_ran([entry])
        built_in = (without_options(name) for name, attack in ran if attack.is_built_in)
        for name in (name for name in built_in if name in _VARIANTS):
            if is_old or (threats := _VARIANTS[name]) is None:
                yield name
            elif entry.threat in threats:
                yield f"{name} (under {manifest.threats[entry.threat].label})"


def _audit(manifest: Manifest) -> Iterator[str]:
    audited = [entry for entry in manifest.entries if entry.audit_size is not None]
    full = dict.fromkeys(
        a for e in audited for a, attack in e.attacks.items() if attack.audit_stage
    )
    size = min((entry.audit_size or 0 for entry in audited), default=0)
    if any(entry.audit_was_cut_short for entry in audited):
        yield f"A time limit cut the audit short, from a sample of {AUDIT_SIZE} images to {size}."
    if full and size and not manifest.scoring.has_one_class:
        yield (
            f"The slower attacks ({'; '.join(full)}) first ran on up to {size} images for each "
            f"budget, drawn at random from those with {manifest.scoring.unit}s left. If they broke "
            "more in any of these, they ran on all."
        )
    elif full and size:
        yield (
            f"The slower attacks ({'; '.join(full)}) first ran on up to {size} images for each "
            "budget, drawn at random from the survivors of the earlier attacks. We measured how "
            "much nearer they brought each image to the decision boundary, as a share of its clean "
            "margin. They then ran on every other survivor that twice the largest such gain would "
            "break."
        )
        if any(entry.audit_took_nearest for entry in audited):
            yield (
                f"The earlier ones among them also ran on the {size} survivors nearest to the "
                "boundary."
            )
        has_several = any(sum(map(bool, data.budgets)) > 1 for data in manifest.datasets)
        if has_several and any(entry.audit_shares_budgets for entry in audited):
            yield "They did not run on an image that had withstood the next larger budget."


def _rounded_copies(manifest: Manifest) -> Iterator[str]:
    rounded = [
        (entry.model, without_options(name))
        for entry in manifest.entries
        for name, attack in entry.attacks.items()
        if attack.observed.in_bfloat16
    ]
    if rounded:
        models, attacks = (
            listing(dict.fromkeys(part), None) for part in zip(*rounded, strict=True)
        )
        yield (
            f"For {models}, {attacks} searched on a bfloat16 copy. We measured the effect of that "
            "rounding on each image, and repeated the search in float32 where it could change the "
            "outcome. The unchanged model classified every image."
        )


def _gradients(manifest: Manifest) -> Iterator[str]:
    """Say where an attack did not use the model's plain gradient."""
    entries = [entry for entry in manifest.entries if not entry.smoothing]
    if names := dict.fromkeys(entry.model for entry in entries if entry.diagnosis.uses_bpda):
        yield (
            f"Steps of {listing(names, None)} that have no useful gradient were taken as the "
            f"identity on the backward pass {_cited('(BPDA)', 'athalye2018obfuscated')}."
        )
    traced = (e for e in entries if any(a.traits.uses("inner-scores") for a in e.attacks.values()))
    if names := dict.fromkeys(entry.model for entry in traced):
        yield (
            f"For {listing(names, None)}, BPDA also followed the gradients of class scores inside "
            "the model, and the unchanged model judged every image."
        )
    for model, draws in {e.model: e.draws for e in entries if e.is_one_draw}.items():
        yield (
            f"{model} is random: each step of a search averaged {draws} draws "
            f"{_cited('(EOT)', 'athalye2018obfuscated')}, and each image was then judged on one "
            "pass with fresh draws, in the version that other draws showed to be the most harmful."
        )


def _scoring(results: Results) -> Iterator[str]:
    manifest = results.manifest
    if manifest.settings.get("universal") or not manifest.scoring.has_one_class:
        yield from _counting(manifest)
    elif manifest.attacks and not all(entry.is_one_draw for entry in manifest.entries):
        yield (
            "An image counts as robust only if it is classified correctly when clean and under "
            "every attack within the budget."
        )
    calibrated = (entry for entry in manifest.distinct_models if CALIBRATION in entry.attacks)
    if signals := dict.fromkeys(signal for entry in calibrated for signal in entry.signals):
        added = manifest.settings.get("detectors", ())
        names = (_cited(s, CITATIONS["detector"].get(s) if s in added else None) for s in signals)
        yield (
            f"Each detection signal ({', '.join(names)}) has a threshold for 5% false alarms, set "
            "on other clean images."
        )
    yield from _detection_counts(results)
    wilson = _cited("95% Wilson intervals", "wilson1927probable")
    if manifest.scoring.has_one_class:
        yield f"Intervals of an accuracy are {wilson} over the images."
    else:
        yield (
            f"Intervals of the {manifest.scoring.measure} are {wilson} at the effective sample "
            "size that a jackknife over the images gives. Those of other metrics are from a "
            "jackknife over ten groups of images."
        )
    if any(manifest.further_seeds.values()):
        yield "Figures with ± are the mean and the standard deviation over the training seeds."


def _counting(manifest: Manifest) -> Iterator[str]:
    """Say what is counted, in a run that has a universal perturbation or several units."""
    yield from filter(None, [counting_rule(manifest), manifest.scoring.method])
    for entry in manifest.distinct_models:
        if entry.score_threshold is not None:
            yield f"{entry.model} has a score threshold of {entry.score_threshold:g}."
        if entry.universal:
            steps = min(fitted.steps for fitted in entry.universal)
            yield (
                f"The perturbation for {entry.model} was fitted on {entry.universal[0].images:,} "
                f"images of {entry.dataset}, in {plural(steps, 'step')}."
            )


def _detection_counts(results: Results) -> Iterator[str]:
    """Give the image counts, which differ if evaluated images also set the thresholds."""
    counts = dict.fromkeys(
        (model.dataset.name, len(model.clean), len(model.calibration), int(model.scored.sum()))
        for model in results.model_records
        if model.entry.signals and model.calibration is not None
    )
    for dataset, evaluated, calibrating, scored in counts:
        yield (
            f"On {dataset}, {calibrating:,} images set the thresholds. Accuracies and AUCs are "
            f"over {evaluated:,} images, and the rates at a threshold over {scored:,}."
        )


def _certificates(manifest: Manifest) -> Iterator[str]:
    ran = dict.fromkeys(method for entry in manifest.entries for method in entry.certificates)
    if ran:
        names = (manifest.solver_engine if method == "solver" else method for method in ran)
        yield f"We certified robustness by {listing(_cited(*_CERTIFIERS[n]) for n in names)}."
    noises = (entry.smoothing for entry in manifest.entries if entry.smoothing)
    yield from dict.fromkeys(
        f"Smoothing with σ = {noise.sigma:g} used {noise.draws:,} draws and a failure probability "
        f"of {noise.alpha:g}, and certifies the smoothed classifier."
        for noise in noises
    )


def _caveats(manifest: Manifest) -> Iterator[str]:
    if manifest.settings.get("quick"):
        yield "This was a quick run, with any training cut short."
    if missing := dict.fromkeys(gap.model for gap in gaps(manifest)):
        yield f"The results of {listing(missing, None)} are incomplete."
