import io
import re
import zlib

from fontTools.ttLib import TTFont

from harness.reports.figures.plotting import export_figure, figure_style, panels


def test_a_pdf_embeds_its_glyphs_without_the_tables_for_typesetting():
    with figure_style():
        canvas, (axes,) = panels(1)
        axes.set_title("ε")
        pdf = export_figure(canvas, "name", "caption").pdf
    streams = re.findall(rb"/Length1 .*?stream\n(.*?)\nendstream", pdf, re.DOTALL)
    fonts = [TTFont(io.BytesIO(zlib.decompress(stream))) for stream in streams]
    assert any("epsilon" in font["glyf"] for font in fonts)
    assert not {"GPOS", "GSUB", "MATH"} & {table for font in fonts for table in font.reader.tables}
