"""A small SVG canvas. Styles are attributes, so that a saved figure looks the same in any program."""

import math
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from kgen_guard.reporting.escaping import line

WIDTH = 780
INK, SOFT, GRID = "#1b1f24", "#59616b", "#e4e7eb"
# Okabe and Ito's orange, green and blue. Shape and line style tell them apart as well.
LOOSE, TASK, STRICT = "#d98e00", "#009e73", "#0072b2"
Point = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    """Maps the values from `first` to `last` onto the places from `start` to `end`."""

    first: float
    last: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return self.start + (value - self.first) / (self.last - self.first) * (self.end - self.start)


def whole_ticks(most: float, intervals: int = 5) -> range:
    """Return ticks from 0 to at least `most`, in steps of 1, 2 or 5 times a power of ten."""
    least = max(most, 1) / intervals
    power = 10 ** max(math.floor(math.log10(least)), 0)
    step = next(size * power for size in (1, 2, 5, 10) if size * power >= least)
    return range(0, math.ceil(max(most, 1) / step) * step + 1, step)


def wrapped(text: str, letters: int, lines: int = 2) -> list[str]:
    """Wrap text into lines. What does not fit is cut from the middle, since names often differ only at the end."""
    text = line(text)
    if any(unicodedata.east_asian_width(letter) in "WF" for letter in text):
        letters = letters * 5 // 9
    parts = textwrap.wrap(text, letters) or [""]
    return parts if len(parts) <= lines else [*parts[: lines - 1], "\N{HORIZONTAL ELLIPSIS}" + text[1 - letters :]]


class Canvas:
    def __init__(self) -> None:
        family = "Helvetica, Arial, Liberation Sans, sans-serif"
        self._root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img", "font-family": family})

    def add(self, tag: str, **attributes: float | str) -> Element:
        values = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 2):g}"
            for name, value in attributes.items()
        }
        return SubElement(self._root, tag, values)

    def text(self, x: float, y: float, text: str, anchor: str = "start", **style: float | str) -> None:
        """Draw one line of text, whose vertical middle is at `y`."""
        attributes = {"font_size": 11.5, "fill": INK, **style}
        self.add("text", x=x, y=y + 4, text_anchor=anchor, **attributes).text = line(text)

    def vertical_text(self, x: float, y: float, text: str) -> None:
        self.text(x, y, text, "middle", transform=f"rotate(-90 {x:g} {y:g})")

    def path(self, points: Iterable[Point], stroke: str, width: float = 0.8, **style: float | str) -> None:
        listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self.add("polyline", points=listed, stroke=stroke, stroke_width=width, **{"fill": "none", **style})

    def marker(self, x: float, y: float, colour: str) -> None:
        if colour == LOOSE:
            self.add("rect", x=x - 4.2, y=y - 4.2, width=8.4, height=8.4, fill="#fff", stroke=colour, stroke_width=1.6)
        elif colour == TASK:
            self.add("path", d=f"M{x:.1f},{y - 4.5:.1f} l4,7.5 h-8 z", fill=colour)
        else:
            self.add("circle", cx=x, cy=y, r=3.3, fill=colour)

    def x_axis(self, x: Scale, y: float, ticks: Sequence[int], title: str, grid_to: float | None = None) -> None:
        for tick in ticks:
            if grid_to is not None:
                self.path([(x(tick), y), (x(tick), grid_to)], GRID)
            self.path([(x(tick), y), (x(tick), y + 4)], INK)
            self.text(x(tick), y + 13, f"{tick:,}", "middle", font_size=10.5)
        self.path([(x.start, y), (x.end, y)], INK)
        self.text((x.start + x.end) / 2, y + 30, title, "middle")

    def y_axis(self, x: Scale, y: Scale, ticks: Sequence[int], title: str | None) -> None:
        """Draw a y axis and its grid. With no title the ticks get no labels, since the panel to the left has them."""
        for tick in ticks:
            self.path([(x.start, y(tick)), (x.end, y(tick))], GRID)
            self.path([(x.start - 4, y(tick)), (x.start, y(tick))], INK)
            if title:
                self.text(x.start - 7, y(tick), f"{tick:,}", "end", font_size=10.5)
        self.path([(x.start, y.start), (x.start, y.end)], INK)
        if title:
            self.vertical_text(x.start - 38, (y.start + y.end) / 2, title)

    def svg(self, height: float, title: str, description: str) -> str:
        for at, (tag, text) in enumerate((("title", title), ("desc", description))):
            self._root.insert(at, Element(tag))
            self._root[at].text = line(text)
        self._root.attrib |= {"viewBox": f"0 0 {WIDTH} {height:g}", "width": str(WIDTH), "height": f"{height:g}"}
        return tostring(self._root, encoding="unicode")
