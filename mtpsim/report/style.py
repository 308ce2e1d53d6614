"""An author's own look: a matplotlib style, and fonts for scripts that the usual one lacks."""

import logging
import math
import os
import tempfile
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.files import MOST_SETTINGS_BYTES, decode_text

# Of matplotlib's defaults, those that are its look. The others would change a figure's size, or how it is saved.
LOOK = ("axes.", "font.", "grid.", "legend.", "lines.", "xtick.", "ytick.")
POINTS = (1, 100)
INCHES = (0.5, 40)
DOTS_PER_INCH = (10, 2400)
MOST_PIXELS = 2e8
SIZE_ASSUMED = (10, 6)  # inches, if a style sets none: about that of our largest figure


def read_style(style: str | os.PathLike[str]) -> dict[str, Any]:
    """From a file, or one of matplotlib's by its name."""
    path = Path(style).expanduser()
    if not path.is_file() and str(style) == "default":
        return {name: matplotlib.rcParamsDefault[name] for name in matplotlib.rcParamsDefault if name.startswith(LOOK)}
    if not path.is_file() and str(style) in matplotlib.style.library:
        return dict(matplotlib.style.library[str(style)].items())
    logger = logging.getLogger("matplotlib")
    complaints = BufferingHandler(MOST_SETTINGS_BYTES)
    logger.addHandler(complaints)  # it only logs the lines that it cannot read
    try:
        with path.open("rb") as file, tempfile.TemporaryDirectory() as scratch:
            clean = Path(scratch, path.name)
            clean.write_bytes(decode_text(file.read(MOST_SETTINGS_BYTES), str(path)).encode())
            settings = dict(matplotlib.rc_params_from_file(clean, fail_on_error=True, use_default_template=False))
        for record in complaints.buffer:
            if "Duplicate key" not in record.msg:
                raise ValueError(record.getMessage().strip().replace(str(clean), path.name))
    except (OSError, ValueError) as error:
        remedy = "give a matplotlib style file, or a style's name such as default or ggplot"
        raise MtpsimError(f"cannot read the style {path}: {first_line(error)}; {remedy}") from error
    finally:
        logger.removeHandler(complaints)
    taken: dict[str, Any] = {name: value for name, value in settings.items() if name != "backend"}
    require_drawable(taken, f"the style {path}")
    return taken


def require_drawable(settings: Mapping[str, Any], whose: str) -> None:
    """matplotlib takes any number for a size, and then fails, draws nothing or fills the memory."""
    for name, value in settings.items():
        least, most = _range_of(name)
        numbers = [part for part in (value if isinstance(value, list) else [value]) if isinstance(part, int | float)]
        if not all(math.isfinite(number) and least <= number <= most for number in numbers):
            allowed = f"from {least:g} to {most:g}" if math.isfinite(most) else "that is finite"
            raise MtpsimError(f"{whose} sets {name} to {value}; give a number {allowed}")
    dots = settings.get("savefig.dpi")
    width, height = settings.get("figure.figsize", SIZE_ASSUMED)
    if isinstance(dots, float) and width * height * dots**2 > MOST_PIXELS:
        raise MtpsimError(f"{whose} asks for over {MOST_PIXELS:,.0f} pixels; lower savefig.dpi or figure.figsize")


def _range_of(name: str) -> tuple[float, float]:
    if name.endswith(("font.size", "fontsize", "labelsize", "titlesize")):
        return POINTS
    if name.endswith(("linewidth", "edgewidth", "markersize", "major.size", "minor.size", ".width")):
        return 0, POINTS[1]
    if name.endswith(".dpi"):
        return DOTS_PER_INCH
    return INCHES if name == "figure.figsize" else (-math.inf, math.inf)


@contextmanager
def blaming(style: str | os.PathLike[str] | None) -> Iterator[None]:
    """matplotlib finds some faults of a style only when it draws."""
    try:
        yield
    except (ValueError, TypeError, ArithmeticError, RuntimeError) as error:
        if style is None:
            raise
        raise MtpsimError(f"cannot draw in the style {style}: {first_line(error)}; mend it, or leave it out") from error


def use_fonts_that_have_the_letters(drawing: Artist) -> None:
    for text in drawing.findobj(Text):
        letters = text.get_text()
        if not letters.isascii():
            own = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
            # Symbols are left out, since fonts of emoji cannot be used.
            written = (letter for letter in letters if unicodedata.category(letter)[0] in "LMNP")
            if missing := frozenset(letter for letter in written if not own.get_char_index(ord(letter))):
                text.set_fontfamily([*text.get_fontfamily(), *_families_with(missing)])


@cache
def _families_with(letters: frozenset[str]) -> list[str]:
    families = []
    while letters:
        path = max(_installed(), key=lambda path: len(_letters_of(path, letters)), default=None)
        if path is None or not (found := _letters_of(path, letters)):
            _ask_for_a_font()
            break
        font_manager.fontManager.addfont(path)  # matplotlib's own list may be older than the font
        families.append(_installed()[path].family_name)
        letters -= found
    return families


def _letters_of(path: str, letters: frozenset[str]) -> set[str]:
    return {letter for letter in letters if _installed()[path].get_char_index(ord(letter))}


@cache
def _installed() -> dict[str, FT2Font]:
    fonts = {}
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("Sans" not in path, path)):
        with suppress(OSError, RuntimeError):
            if (font := FT2Font(path)).scalable and not font.family_name.startswith((".", "Last")):
                fonts[path] = font
    return fonts


@cache
def _ask_for_a_font() -> None:
    notice(
        "No installed font has all the letters of a figure's labels, so some show as boxes. For Chinese, Japanese "
        "and Korean, install Noto Sans CJK (on Debian or Ubuntu, the package fonts-noto-cjk)."
    )
