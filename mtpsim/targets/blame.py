"""Another library's failure on a model's files, as one line with the true cause."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from mtpsim.errors import MtpsimError, first_line, is_out_of_memory


def _is_damage(error: BaseException | None) -> bool:
    """A file that does not parse at all, as opposed to one that says something that cannot be run."""
    if error is None:
        return False
    return isinstance(error, SafetensorError | json.JSONDecodeError | UnicodeDecodeError) or _is_damage(
        error.__cause__ or error.__context__
    )


@contextmanager
def blaming(name: str, part: str) -> Iterator[None]:
    try:
        yield
    except MtpsimError:
        raise
    except Exception as error:
        cause = first_line(error)
        if is_out_of_memory(error):
            cause = "out of memory"
            remedy = "close other programs, or choose a smaller model"
        elif _is_damage(error):
            remedy = "the file is damaged, so copy or download it again"
        elif isinstance(error, OSError) and error.errno:
            remedy = "fix that and run the same command"
        else:
            remedy = "correct the model's files, or choose another model"
        raise MtpsimError(f"cannot load the {part} of {name}: {cause}; {remedy}") from error
