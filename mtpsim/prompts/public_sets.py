"""Public prompt sets, downloaded once from their publishers at a fixed revision."""

import gzip
import hashlib
import os
from contextlib import suppress
from typing import NamedTuple

from mtpsim.cache import ELSEWHERE, cache_folder, read_entry, write_entry
from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.files import require_writable

TIMEOUT_SECONDS = 20
MOST_BYTES = 2**25  # far more than either set


class PublicSet(NamedTuple):
    address: str
    sha256: str
    credit: str


PUBLIC_SETS = {
    "spec-bench": PublicSet(
        "https://raw.githubusercontent.com/hemingkx/Spec-Bench/fd2c1cd7d2201ef71db4c5f4e455008f017967bf"
        "/data/spec_bench/question.jsonl",
        "4b6d33e79484f9841c487ee87d1cf6aa8c6066f61d5d482ff09e5a007fafdf04",
        "Spec-Bench (Xia et al., 2024)",
    ),
    "humaneval": PublicSet(
        "https://raw.githubusercontent.com/openai/human-eval/6d43fb980f9fee3c892a914eda09951f772ad10d"
        "/data/HumanEval.jsonl.gz",
        "b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef",
        "HumanEval (Chen et al., 2021)",
    ),
}


def public_set(source: object) -> str | None:
    """The set that `source` names, if any. A file of the same name comes first."""
    if isinstance(source, str | os.PathLike) and str(source).lower() in PUBLIC_SETS and not os.path.isfile(source):
        return str(source).lower()
    return None


def fetch_public_set(name: str) -> bytes:
    """The set as JSON Lines."""
    wanted = PUBLIC_SETS[name]
    entry = cache_folder() / "prompts" / wanted.sha256[:16]
    by_hand = cache_folder() / "prompts" / name / wanted.address.rsplit("/", 1)[1]  # the user's, so never written
    data = read_entry(entry) or b""
    with suppress(OSError):
        data = data or by_hand.read_bytes()
    if hashlib.sha256(data).hexdigest() != wanted.sha256:
        require_writable(entry.parent, ELSEWHERE)
        remedy = f"get {wanted.address} and save it as {by_hand}" + (", in place of the file there" if data else "")
        data = _download(name, wanted.address, remedy)
        if hashlib.sha256(data).hexdigest() != wanted.sha256:
            raise MtpsimError(f"the download of {name} does not have the published checksum; {remedy}")
        write_entry(entry, [data])
        notice(f"Downloaded {wanted.credit}.")
    return gzip.decompress(data) if by_hand.suffix == ".gz" else data


def _download(name: str, address: str, remedy: str) -> bytes:
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with urlopen(address, timeout=TIMEOUT_SECONDS) as response:
            return bytes(response.read(MOST_BYTES))
    except (OSError, HTTPException) as error:
        cause = str(getattr(error, "reason", "")) or first_line(error)
        raise MtpsimError(f"cannot download {name}: {cause}; connect to the network, or {remedy}") from error
