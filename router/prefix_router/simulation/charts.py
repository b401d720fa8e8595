"""Line and bar charts, drawn by pygal, as static SVG elements to embed in HTML."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pygal  # type: ignore[import-untyped]
from pygal.style import Style  # type: ignore[import-untyped]
from xxhash import xxh3_64_hexdigest

type Point = tuple[float, float]

UPPER_BOUND_LABEL = "best possible"  # A series with this label is drawn grey and dashed.
UPPER_BOUND_COLOR = "#888888"
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8e6bd1", "#a6761d", "#7f9c00")
SVG_NAMESPACE = "http://www.w3.org/2000/svg"
WIDTH_PX = 480
LEGEND_COLUMNS = 3
MAX_LEGEND_LABEL_LENGTH = 18  # A longer label needs wider columns, so the legend has one fewer.
LEGEND_ROW_HEIGHT_PX = 18


class Bar(NamedTuple):
    label: str
    value: float
    color: str


def assign_colors(labels: Iterable[str]) -> dict[str, str]:
    return {**dict(zip(dict.fromkeys(labels), cycle(PALETTE))), UPPER_BOUND_LABEL: UPPER_BOUND_COLOR}


def render_line_chart(title: str, x_title: str, series: Mapping[str, Sequence[Point]]) -> str:
    colors = assign_colors(series)
    has_long_label = max(map(len, series)) > MAX_LEGEND_LABEL_LENGTH
    column_count = min(LEGEND_COLUMNS - has_long_label, len(series))
    full_row_count, remainder = divmod(len(series), column_count)
    partial_row_px = LEGEND_ROW_HEIGHT_PX if remainder else 0  # pygal reserves space only for full rows.
    chart = pygal.XY(
        _create_config(title, [colors[label] for label in series]),
        height=310 + LEGEND_ROW_HEIGHT_PX * full_row_count + partial_row_px,
        margin_bottom=10 + partial_row_px,
        x_title=x_title,
        range=(0, max(y for points in series.values() for _, y in points) or 1),
        legend_at_bottom=True,
        legend_at_bottom_columns=column_count,
    )
    for label, points in series.items():
        stroke_style = {"dasharray": "6 4"} if label == UPPER_BOUND_LABEL else None
        chart.add(label, list(points), stroke_style=stroke_style)
    return _render_static_svg(chart)


def render_bar_chart(title: str, bars: Sequence[Bar]) -> str:
    bottom_up = bars[::-1]  # pygal draws the first bar at the bottom.
    chart = pygal.HorizontalBar(
        _create_config(title, PALETTE),
        height=70 + 26 * len(bars),
        x_labels=[bar.label for bar in bottom_up],
        range=(0, 1.2 * max(bar.value for bar in bars) or 1),  # The margin is for the value labels.
        show_legend=False,
        print_values=True,
        print_values_position="top",
        css=(..., "inline:.text-overlay text.value { text-anchor: start }"),  # `...` keeps the defaults.
        formatter=lambda value: f"{value:.3g}" if value < 100 else f"{value:,.0f}",
    )
    chart.add(title, [{"value": bar.value, "color": bar.color} for bar in bottom_up])
    return _render_static_svg(chart)


def to_svg_file(svg: str) -> str:
    """Adds the namespace, size and colors that an embedded chart inherits from its page."""
    attributes = f'xmlns="{SVG_NAMESPACE}" width="600" style="background:#fff;color:#222"'
    return svg.replace("<svg ", f"<svg {attributes} ", 1) + "\n"


def _create_config(title: str, colors: Sequence[str]) -> Any:
    # currentColor follows the page's light or dark color scheme.
    style = Style(
        colors=colors,
        value_colors=["currentColor"] * len(colors),
        background="transparent",
        plot_background="transparent",
        foreground="currentColor",
        foreground_strong="currentColor",
        foreground_subtle="#8884",
        guide_stroke_color="#8884",
        major_guide_stroke_color="#8884",
        opacity=1,
        stroke_opacity=1,
        stroke_width=2,
        font_family="system-ui, sans-serif",
        title_font_size=14,
        label_font_size=12,
        major_label_font_size=12,
        legend_font_size=12,
        value_font_size=12,
    )
    return pygal.Config(
        title=title,
        style=style,
        width=WIDTH_PX,
        margin=10,
        margin_right=24,
        max_scale=7,
        truncate_label=-1,
        truncate_legend=-1,
        value_formatter=lambda value: f"{value:,g}",
        x_value_formatter=lambda value: f"{value:,g}",
    )


def _render_static_svg(chart: Any) -> str:
    """Drops pygal's scripts, comments and XML namespace, so the markup has no code and no URL."""
    # pygal scopes its CSS by a random ID. A content hash keeps the output reproducible.
    chart.uuid = xxh3_64_hexdigest(repr((chart.config.title, chart.raw_series)).encode())
    root = ElementTree.fromstring(chart.render())
    for element in root.iter():
        element.tag = element.tag.removeprefix(f"{{{SVG_NAMESPACE}}}")
    for definitions in root.findall("defs"):
        for script in definitions.findall("script"):
            definitions.remove(script)
    root.set("role", "img")
    return ElementTree.tostring(root, encoding="unicode")
