"""A colour, a dash and a marker for each run, which the plots, the legends and the tables share."""

from collections import Counter
from dataclasses import dataclass

COLOURS = (  # each shows on white and on the dark theme
    *("#3b7ddd", "#e8802a", "#1fa584", "#d6409f", "#b39b16", "#8a5fdf"),
    *("#dc3c3c", "#7f8b9b", "#22bde0", "#96603a", "#7cc030", "#f09cb4"),
)
DASHES = ("solid", "6px,3px", "2px,2px", "8px,2px,2px,2px", "11px,4px", "2px,5px")
MARKERS = {  # plotly's name, and its outline for the legend
    "circle": "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "square": "M-3.5-3.5h7v7h-7z",
    "diamond": "M0-5 5 0 0 5-5 0z",
    "triangle-up": "M0-5 5 4H-5z",
    "cross": "M-1.5-5h3v3.5H5v3H1.5V5h-3V1.5H-5v-3h3.5z",
    "triangle-down": "M0 5 5-4H-5z",
    "hourglass": "M-4-4h8l-8 8h8z",
}


@dataclass
class Style:
    family: str
    colour: str
    dash: str
    marker: str


def assign_styles(families: dict[str, str]) -> dict[str, Style]:
    """From each run's family, whose members share a colour. The first 42 of one colour differ in dash or marker."""
    numbers = {family: number for number, family in enumerate(dict.fromkeys(families.values()))}
    styles, uses = {}, Counter[int]()
    for name, family in families.items():
        colour = numbers[family] % len(COLOURS)
        marker = list(MARKERS)[(colour + uses[colour]) % len(MARKERS)]
        styles[name] = Style(family, COLOURS[colour], DASHES[uses[colour] % len(DASHES)], marker)
        uses[colour] += 1
    return styles
