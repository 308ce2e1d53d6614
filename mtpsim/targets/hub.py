"""Getting a model's files from huggingface.co, or from the local copy when that is whole."""

import errno
import glob
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError
from tqdm import tqdm

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.targets.support import gguf_refusal

# No pickles and no code: only what is safe to load.
DESCRIPTION = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHTS = "model.safetensors"


class _NoBar(tqdm):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": True})


def weight_names(folder: Path, whole: str = WEIGHTS) -> list[str]:
    """The files that transformers would load: the `whole` one, or else the shards that its index names.

    An index that names the whole file adds others to it, such as one with the MTP layer.
    """
    index = folder / f"{whole}.index.json"
    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.is_file() else [whole]
    return [whole] if whole not in shards and (folder / whole).is_file() else shards


def weight_files(folder: Path, whole: str = WEIGHTS) -> list[Path]:
    """Those files, or nothing if any is missing."""
    files = [folder / name for name in weight_names(folder, whole)]
    return files if all(path.is_file() for path in files) else []


def require_every_shard(name: str, folder: Path, whole: str = WEIGHTS) -> None:
    shards = weight_names(folder, whole)
    missing = [shard for shard in shards if not (folder / shard).is_file()]
    if missing and shards != [whole]:
        raise MtpsimError(f"{name} lacks {missing[0]}, which its index names; copy or download it")


def name_unread(name: str, read: Collection[Path], found: Collection[Path]) -> None:
    if unread := sorted(path.name for path in found if path not in read):
        used = min(read).name + (" and the other shards that its index names" if len(read) > 1 else "")
        notice(f"The weights of {name} are read from {used}. Not read: {', '.join(unread)}.")


def fetch_description(name: str) -> Path:
    """The config and tokenizer, which are enough to refuse most bad input."""
    needed = ("config.json", "tokenizer.json", "tokenizer_config.json")
    folder = _fetch(
        name, lambda folder: all((folder / file).is_file() for file in needed), DESCRIPTION, tqdm_class=_NoBar
    )
    if "gguf" in name.lower() and not all((folder / file).is_file() for file in needed):
        raise gguf_refusal(name)
    return folder


def fetch_weights(name: str, folder: Path, whole: str = WEIGHTS, what: str = "model") -> None:
    """Into the `folder` of a snapshot, which already has the index if there is one."""
    patterns = [glob.escape(file) for file in dict.fromkeys([whole, *weight_names(folder, whole)])]
    _fetch(name, lambda folder: bool(weight_files(folder, whole)), patterns, what, revision=folder.name)


def fetch_files(name: str, patterns: list[str], what: str, revision: str | None = None) -> Path:
    """Those that match, unless one that matches the first pattern is here. `what` is the word for it in a message."""
    return _fetch(name, lambda folder: any(folder.glob(patterns[0])), patterns, what, revision=revision)


def _fetch(
    name: str, is_whole: Callable[[Path], bool], patterns: list[str], what: str = "model", **options: Any
) -> Path:
    options["allow_patterns"] = patterns
    if not any("/" in pattern for pattern in patterns):
        options["ignore_patterns"] = ["*/*"]
    try:
        with suppress(LocalEntryNotFoundError):
            if is_whole(folder := Path(huggingface_hub.snapshot_download(name, local_files_only=True, **options))):
                return folder
        return Path(huggingface_hub.snapshot_download(name, **options))
    except GatedRepoError as error:
        raise MtpsimError(f"{name} is gated; accept its terms on huggingface.co and run `hf auth login`") from error
    except Exception as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if isinstance(error, HFValidationError) or getattr(response, "status_code", None) in (401, 403, 404):
            if "gguf" in name.lower():
                raise gguf_refusal(name) from error
            raise MtpsimError(
                f"unknown {what} {name!r}: it is neither a folder nor a model that huggingface.co serves; "
                "check the spelling, or run `hf auth login` if it is private"
            ) from error
        if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
            raise MtpsimError(f"cannot download {name}: {first_line(error)}; set HF_HOME to another folder") from error
        raise MtpsimError(
            f"{what} {name} is not cached and huggingface.co cannot be reached ({type(error).__name__}); "
            "connect to the network (and unset HF_HUB_OFFLINE), or give a folder that holds it"
        ) from error
