"""Assembles `summary.md`: the report's verdict and warnings on one screen."""

import re
from collections.abc import Iterator
from dataclasses import replace

from harness.analysis.results import Results
from harness.core.errors import short_list
from harness.records.folder import RunFolder
from harness.reports.document import Block, Document, Section, Table, Text
from harness.reports.run_report import dataset_views, summary, title, verdict_results
from harness.reports.sections import all_threats, checkpoints, trust
from harness.reports.view import View

_MOST_ROWS = 8
"""A table shows at most this many models. We chose it to leave room for the verdict."""


def summary_document(results: Results) -> Document:
    shown = verdict_results(results)
    blocks: list[Block] = [*_notices(results), *trust.notices(shown)]
    for view in dataset_views(shown):
        texts, table = summary(view)
        # A command is long, and holds paths that mean nothing to the reader of a model card.
        blocks += [text for text in texts if not text.command]
        if view.is_joint:
            table = next(all_threats.by_threat(view), table)
        blocks.append(_shortened(table, view))
    version = results.manifest.versions.get("advharness", "")
    blocks += [*_warnings(shown), Text(f"Measured by advharness {version}. report.html has more.")]
    return Document(title(shown), [Section("", blocks)])


def _notices(results: Results) -> Iterator[Text]:
    if RunFolder(results.path).outdated_warning():
        text = "A later run into their folder was refused, has failed or has not finished."
        yield Text(text, "notice", "These results are outdated.")
    if results.manifest.was_cut_short:
        text = "It attacked fewer images than were asked for, or audited fewer than usual."
        yield Text(text, "notice", "The run was cut short.")


def _shortened(table: Table, view: View) -> Table:
    """Keep the rows of the best models, and that of the end of each series."""
    if len(table.rows) <= _MOST_ROWS or table.header[0] != "Model":
        return table
    eps = None if view.is_joint else view.eps
    ranking = all_threats.joint_ranking(view) if eps is None else view.ranking(eps)
    lasts = [[*names][-1] for names in view.results.manifest.series.values()]
    wanted = [*checkpoints.best_names(view, eps), *lasts, *(row["model"] for row in ranking)]
    kept = [name for name in dict.fromkeys(wanted) if name in view.names][:_MOST_ROWS]
    rows = [row for name, row in zip(view.names, table.rows, strict=True) if name in kept]
    which = "the most robust" + (", and the last checkpoint" if lasts else "")
    caption = f"{table.caption} These are {len(rows)} of {len(table.rows)} rows: {which}."
    return replace(table, rows=rows, caption=caption)


def _warnings(results: Results) -> Iterator[Text]:
    """Yield one error or warning of each kind, and name the models that have others like it."""
    serious = results.findings[results.findings["severity"] != "info"]
    # A warning matters most on the model that the verdict favours, so that one is quoted.
    standings = results.ranking.groupby("model")["standing"].mean()
    for _, unordered in serious.groupby("code", sort=False):
        rows = unordered.sort_values("model", key=lambda n: -n.map(standings), kind="stable")
        first, *others = trust.findings(results, rows)
        # The last sentence only introduces the command.
        text = re.sub(r"(?<=\.) [^.]*:$", "", first.text) if first.command else first.text
        if others:
            models = rows["model"][rows["message"] != rows["message"].iloc[0]].unique()
            text += f" The report has {len(others)} more like this, for {short_list(models)}."
        yield replace(first, text=text, command="")
