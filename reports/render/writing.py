"""Writes a document and its files into a folder."""

import base64
from collections.abc import Mapping
from pathlib import Path

import jinja2
import pandas as pd

from harness.analysis.results import Results
from harness.core.storage import supersede, write_bytes, write_json, write_text
from harness.reports.document import BestCell, Document, Figure, Table, slug
from harness.reports.render import formatting
from harness.reports.render.latex import latex_table
from harness.reports.render.page import charting_library, column_classes, script_data
from harness.reports.run_report import run_document
from harness.reports.run_summary import summary_document


def write_reports(results: Results) -> None:
    write_json(results.path / "results.json", results.as_json())
    tables = {
        f"tables/{name}.csv": formatting.csv_table(
            pd.json_normalize(table.to_dict("records"), sep="_")  # type: ignore[arg-type]
        ).encode()
        for name, table in results.tables().items()
        if not table.empty
    }
    tables["tables/images.csv"] = formatting.csv_table(results.images).encode()
    write_document(run_document(results), results.path, tables)
    summary = render(summary_document(results), "summary.md")
    write_text(results.path / "summary.md", formatting.without_autolinks(summary))


def write_document(
    document: Document, folder: Path, other_files: Mapping[str, bytes] | None = None
) -> None:
    files = dict(other_files or {}) | {name: text.encode() for name, text in document.files.items()}
    for block in document.blocks:
        if isinstance(block, Figure):
            files[f"figures/{block.name}.png"] = block.png
            files[f"figures/{block.name}.pdf"] = block.pdf
        elif isinstance(block, Table):
            frame = pd.DataFrame(block.shown_rows, columns=block.header)
            files[f"tables/{block.name}.csv"] = formatting.csv_table(frame).encode()
            files[f"tables/{block.name}.tex"] = latex_table(block).encode()
    for name, content in files.items():
        write_bytes(folder / name, content)
    # Files left by an earlier report would be mistaken for current ones.
    for pattern in ("figures/*.png", "figures/*.pdf", "tables/*.csv", "tables/*.tex"):
        for path in set(folder.glob(pattern)) - {folder / name for name in files}:
            supersede(path)
    for name in ("report.html", "report.md"):
        write_text(folder / name, render(document, name))


def render(document: Document, template: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1] / "templates"),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "slug": slug,
        "md": formatting.markdown_text,
        "md_code": formatting.markdown_code,
        "md_table": formatting.markdown_table,
    }
    environment.tests["best"] = lambda cell: isinstance(cell, BestCell)
    environment.globals |= {f.__name__: f for f in (script_data, charting_library, column_classes)}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template(f"{template}.jinja").render(document=document)
