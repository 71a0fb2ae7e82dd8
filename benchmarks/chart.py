"""Draws the drafter benchmark as an SVG with one bar chart per figure."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape

PANELS = {
    "tokens_per_second": "Tokens per second, once warm",
    "longest_stall_s": "Longest stall of a warm worker (s)",
    "failures": "Failures",
}
LABELS, PANEL, BAR, ROW, TOP = 260, 240, 170, 28, 40


def draw(rows: Mapping[str, Mapping[str, float]]) -> str:
    width, height = LABELS + PANEL * len(PANELS), TOP + ROW * len(rows) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for row, name in enumerate(rows):
        parts.append(f'<text x="10" y="{TOP + ROW * row + 15}">{escape(name)}</text>')
    for column, (key, title) in enumerate(PANELS.items()):
        x = LABELS + PANEL * column
        largest = max(figures[key] for figures in rows.values()) or 1
        parts.append(f'<text x="{x}" y="22" font-weight="bold" font-size="12">{title}</text>')
        for row, (name, figures) in enumerate(rows.items()):
            y, length = TOP + ROW * row, round(BAR * figures[key] / largest)
            colour = "#1a7f37" if name == "patched" else "#8c959f"
            parts.append(f'<rect x="{x}" y="{y}" width="{length}" height="20" fill="{colour}"/>')
            parts.append(f'<text x="{x + length + 5}" y="{y + 15}">{figures[key]:,}</text>')
    return "\n".join([*parts, "</svg>", ""])
