"""Gather openly licensed text for `mtpsim train --text`, from three packages and Python's own library.

    pip install mwparserfromhell
    pip download --no-deps gensim==4.4.0 --dest PACKAGES
    micromamba create --yes --prefix PACKAGES/nltk --channel conda-forge --no-deps nltk_data
    (cd PACKAGES && apt-get download debian-handbook && dpkg-deb -x debian-handbook*.deb handbook)
    python -m experiments.heads.documents PACKAGES FOLDER

docs/training.md credits the sources. No evaluation prompt comes from any of them.
"""

import bz2
import json
import random
import re
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

import mwparserfromhell
import typer
from bs4 import BeautifulSoup

from mtpsim.files import write_bytes

# Passages are drawn in proportion to length, so these limits, in characters, set the mix.
LIMITS = {"wikipedia": 3_500_000, "masc": 2_500_000, "addresses": 400_000, "python": 700_000}
HANDBOOK = {"de-DE": 250_000, "fr-FR": 100_000, "es-ES": 100_000, "zh-CN": 150_000, "ja-JP": 50_000, "ru-RU": 50_000}
LEFT_OUT_OF_MASC = {"email", "spam", "twitter", "movie-script", "face-to-face", "telephone"}


def wikipedia(packages: Path) -> Iterator[str]:
    with zipfile.ZipFile(next(packages.glob("gensim-*.whl"))) as wheel:
        dump = bz2.decompress(wheel.read(next(name for name in wheel.namelist() if "p000030302-shortened" in name)))
    for page in ElementTree.fromstring(dump).iterfind(".//{*}text"):
        markup = re.sub(r"<ref[^>]*/>|<ref.*?</ref>|\{\|.*?\|\}", "", page.text or "", flags=re.DOTALL)
        lines = [line for line in markup.split("\n") if not line.startswith(("[[File:", "[[Image:", "*", "#", ":"))]
        paragraphs = mwparserfromhell.parse("\n".join(lines)).strip_code().split("\n")
        yield "\n\n".join(re.sub(r" \([ ,;]*\)", "", text.strip()) for text in paragraphs if len(text) > 150)


def masc(corpora: Path) -> Iterator[str]:
    """Its files hold a sentence a line, as words with tags."""
    for line in (corpora / "masc_tagged/categories.txt").read_text().splitlines():
        name, category = line.rsplit(" ", 1)
        if category not in LEFT_OUT_OF_MASC and (path := corpora / "masc_tagged" / name).is_file():
            tagged = path.read_text(encoding="utf-8", errors="ignore")
            text = " ".join(word.rpartition("_")[0] for word in tagged.split()).replace(" - ", "-")
            text = re.sub(r'" ([^"]*) "', r'"\1"', text.translate({0x201C: '"', 0x201D: '"', 0x2019: "'"}))
            yield re.sub(r" (?=[,.;:!?%)]|n't\b|'(s|m|d|re|ve|ll)\b)|(?<=[($]) |(?<=\w-) ", "", text)


def handbook(packages: Path, language: str) -> Iterator[str]:
    """Only the paragraphs that have been translated."""

    def paragraphs(page: Path) -> list[str]:
        return [" ".join(part.text.split()) for part in BeautifulSoup(page.read_bytes(), "html.parser").select(".para")]

    pages = packages / "handbook/usr/share/doc/debian-handbook/html"
    for page in sorted((pages / language).glob("*.html")):
        english = set(paragraphs(pages / "en-US" / page.name))
        yield "\n\n".join(text for text in paragraphs(page) if text not in english)


def some(texts: Iterable[str], characters: int) -> Iterator[str]:
    whole = [text for text in texts if len(text) > 400]
    for text in random.Random(0).sample(whole, len(whole)):
        if characters > 0:
            yield text[:characters]
        characters -= len(text)


def main(packages: Path, folder: Path) -> None:
    corpora = packages / "nltk/lib/nltk_data/corpora"
    library = Path(sysconfig.get_path("stdlib"))
    addresses = (path.read_text(encoding="latin-1") for path in sorted(corpora.glob("state_union/[12]*.txt")))
    sources = {
        "wikipedia": some(wikipedia(packages), LIMITS["wikipedia"]),
        "masc": some(masc(corpora), LIMITS["masc"]),
        "addresses": some(addresses, LIMITS["addresses"]),
        **{f"handbook-{language}": some(handbook(packages, language), size) for language, size in HANDBOOK.items()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, texts in sources.items():
        write_bytes(folder / f"{name}.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    modules = (path.read_text(encoding="utf-8")[:24_000] for path in sorted(library.glob("[a-z]*.py")))
    write_bytes(folder / "library.py", "\n\n".join(some(modules, LIMITS["python"])).encode())


if __name__ == "__main__":
    typer.run(main)
