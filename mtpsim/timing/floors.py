"""The least time that a pass of the tuned runner could take here: that of reading memory, or that of its arithmetic."""

from mtpsim.kernels.decode.arithmetic import MULTIPLY_ADDS
from mtpsim.targets.cpu.runner import TunedRunner
from mtpsim.targets.model import Model
from mtpsim.timing.parts import ARITHMETIC, LONG_STEP, PROMPT, READING, ROWS, STEP, pass_of


def bytes_read(target: Model, context: int) -> int:
    """By a pass: the weights, and the cache."""
    assert isinstance(target.runner, TunedRunner)
    position = target.runner.cache_value_bytes * (target.checkpoint.values_kept() - target.checkpoint.values_kept(0))
    return sum(matrix.panels.nbytes for matrix in target.runner.matrices) + context * position


def multiply_adds(target: Model, cached: int, rows: int, scored: int) -> int:
    assert isinstance(target.runner, TunedRunner)
    *layers, output = (matrix.n * matrix.k for matrix in target.runner.matrices)
    attention = sum(
        2 * block.attention_out.k * min(cached + row + 1, block.window)
        for block in target.runner.blocks
        for row in range(rows)
    )
    return rows * sum(layers) + scored * output + attention


def over_floors(
    target: Model, steps: dict[str, float], context: int, long_context: int
) -> dict[str, dict[str, object]]:
    """For each pass, which floor is the higher, and its time over that. `steps` has each part's time."""
    shapes = {STEP: (context, 1, 1), PROMPT: (0, context, 1), LONG_STEP: (long_context, 1, 1)}
    shapes |= {pass_of(rows): (context, rows, rows) for rows in ROWS}
    found: dict[str, dict[str, object]] = {}
    for name, (cached, rows, scored) in shapes.items():
        floors = {
            "memory": steps[READING] * bytes_read(target, cached) / bytes_read(target, 0),
            "arithmetic": steps[ARITHMETIC] * multiply_adds(target, cached, rows, scored) / MULTIPLY_ADDS,
        }
        if name in steps:
            found[name] = {
                "floor": max(floors, key=floors.__getitem__),
                "over_floor": steps[name] / max(floors.values()),
            }
    return found
