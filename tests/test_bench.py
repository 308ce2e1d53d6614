import json
from itertools import count

import numpy as np
import pytest

from mtpsim import Model, bench
from mtpsim.kernels.decode import arithmetic
from mtpsim.kernels.decode import bandwidth as reading
from mtpsim.targets.cpu.runner import TunedRunner
from mtpsim.timing.floors import bytes_read, over_floors

SMALL = ["--limit", 2, "--laps", 2, "--context", 20, "--long-context", 90, "--max-new-tokens", 8]


def test_its_figures_follow_a_clock_that_counts_rows(model, heads, monkeypatch):
    """A pass costs 10, and 1 for each row. Nothing else takes any time to speak of."""
    spent, ticks, real = [0], count(), TunedRunner._states

    def states(self, batch, *more):
        spent[0] += 10 + sum(len(feed.tokens) for feed in batch)
        return real(self, batch, *more)

    monkeypatch.setattr(TunedRunner, "_states", states)
    monkeypatch.setattr(Model, "clock", lambda self: spent[0] + 1e-6 * next(ticks))
    answer = bench([heads["mtp"]], ["the cat"], model=model, laps=2, context=30, long_context=9999, max_new_tokens=12)
    steps = {name: part["plain_steps"]["median"] for name, part in answer["parts"].items()}
    assert [steps[name] for name in ("pass of 6 rows", "prompt pass")] == pytest.approx([16 / 11, 40 / 11], rel=1e-4)
    assert (answer["prompt_tokens_per_second"], answer["long_context"]) == (pytest.approx(30 / 40), 512 - 17)
    position, weights = 3 * 2 * 2 * 12 * 4, answer["weight_bytes"]
    assert answer["long_bytes_over_bytes"] == (weights + 495 * position) / (weights + 30 * position)
    assert weights >= 2 * (3 * (72 * 192 + 3 * 72 * 100) + 45 * 72)
    plain, deep, best = answer["decoding"]
    assert (plain["tokens_per_second"], deep["depth"], deep["mode"]) == (pytest.approx(1 / 11, rel=1e-4), 5, "chain")
    assert best["speedup"] > deep["speedup"] == pytest.approx(deep["speedup_by_prompt"]["median"])


@pytest.mark.parametrize("runner", ["tuned", "transformers"])
def test_the_command_prints_tables_or_json(cli, model_folder, runner):
    arguments = ["bench", "--model", model_folder, "--runner", runner, "--drafters", "lookup", *SMALL]
    status, out, _ = cli(*arguments)
    assert (status, "5 drafts by lookup" in out, "as reading its" in out) == (0, True, runner == "tuned")
    assert all(row["same_as_plain"] == 2 for row in json.loads(cli(*arguments, "--json")[1])["decoding"])


def test_reading_the_weights_reads_every_word(monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 200)
    arrays = [np.random.default_rng(size).integers(2**31, size=size, dtype=np.int32) for size in (3, 50, 1237)]
    totals = reading.Reader(arrays)()
    assert np.bitwise_xor.reduce(totals) == np.bitwise_xor.reduce(np.concatenate(arrays))


def test_the_arithmetic_is_all_done():
    assert arithmetic.Multiplier()() == arithmetic.MULTIPLY_ADDS


def test_a_pass_is_set_against_the_higher_of_its_two_floors(model):
    """Here reading the weights takes 1, and so do a million multiply-adds."""
    layers, output, position = 3 * (72 * 192 + 3 * 72 * 100), 45 * 72, 3 * 2 * 72
    steps = {"reading the weights": 1, "arithmetic alone": arithmetic.MULTIPLY_ADDS / 1e6}
    steps |= {"plain step": 2, "pass of 17 rows": 3, "prompt pass": 5}
    found, weights = over_floors(model, steps, 30, 0), bytes_read(model, 0)
    assert {name: tuple(each.values()) for name, each in found.items()} == {
        "plain step": ("memory", pytest.approx(2 * weights / (weights + 30 * 3 * 2 * 2 * 12 * 4))),
        "pass of 17 rows": (
            "arithmetic",
            pytest.approx(3e6 / (17 * (layers + output) + sum(range(31, 48)) * position)),
        ),
        "prompt pass": ("arithmetic", pytest.approx(5e6 / (30 * layers + output + sum(range(1, 31)) * position))),
    }
