"""Figures that need no display, leave Matplotlib's global state alone, and keep text as text."""

import io
from functools import cache

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from heron_bench.logs import printable

DPI = 160
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P")


def new_figure(width: float, height: float) -> Figure:
    """An empty figure, sized in inches."""
    figure = Figure(figsize=(width, height), layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def series_style(index: int) -> tuple[str, str]:
    """A colour and a marker. The pair does not repeat for 42 series."""
    return COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8, length=2)
    axes.set_axisbelow(True)


def drawable(text: str) -> str:
    """One line of a user's text, with any character that the font lacks spelt out."""
    return "".join(c if ord(c) in _glyphs() else ascii(c)[1:-1] for c in printable(text))


@cache
def _glyphs() -> frozenset[int]:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return frozenset(font.get_charmap())


def figure_bytes(figure: Figure) -> bytes:
    """The figure as a PNG. No text in it is read as mathtext or TeX, whatever dollars it holds."""
    content = io.BytesIO()
    # The settings reach tick labels that are only made while drawing.
    with mpl.rc_context({"text.parse_math": False, "text.usetex": False}):
        for text in figure.findobj(Text):
            text.set(parse_math=False, usetex=False)
        figure.savefig(content, format="png", dpi=DPI)
    return content.getvalue()
