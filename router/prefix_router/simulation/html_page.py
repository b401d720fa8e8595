"""A self-contained HTML page of charts and tables, with no script and no external resource."""

from collections.abc import Iterable, Sequence
from html import escape

STYLESHEET = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 1080px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)); gap: 1rem }
.table { overflow-x: auto; margin: 1.5rem 0 }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .4rem; text-align: right; border-bottom: 1px solid #8884; white-space: nowrap }
th { white-space: normal; overflow-wrap: normal; vertical-align: bottom }
tr > :first-child { text-align: left }
"""


def render_page(title: str, paragraphs: Iterable[str], body_html: str) -> str:
    """Escapes `title` and `paragraphs`, and inserts `body_html` verbatim."""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{STYLESHEET}</style>
<h1>{escape(title)}</h1>
{"".join(f"<p>{escape(paragraph)}</p>" for paragraph in paragraphs)}
{body_html}</html>
"""


def render_chart_grid(svg_charts: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(svg_charts)}</div>'


def render_table(rows: Sequence[Sequence[str]]) -> str:
    """`rows[0]` is the header. Escapes every cell."""
    header, *body = rows
    rows_html = _render_row("th", header) + "".join(_render_row("td", row) for row in body)
    return f'<div class="table"><table>{rows_html}</table></div>'


def _render_row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
