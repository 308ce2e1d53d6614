"""Acceptance along the order of a run's requests, for a run in which a drafter remembers the earlier ones."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL, by_prompt, interval, pooled
from mtpsim.results.records import Combination
from mtpsim.results.schema import OrderRow
from mtpsim.results.tally import Tally


def by_order(tallies: Mapping[Combination, Sequence[Tally]]) -> Iterator[OrderRow]:
    """The other drafters get the same stretches, so that a change of task is not taken for the memory's doing."""
    remembering = {method.temperature: own for method, own in tallies.items() if own[0].remembered_tokens is not None}
    for method, own in tallies.items():
        if not method.policy.depth or method.temperature not in remembering:
            continue
        stretches: dict[str, list[int]] = defaultdict(list)
        for index, tally in enumerate(remembering[method.temperature]):
            stretches[tally.prompt].append(index)
        for indices in stretches.values():
            sums = by_prompt((str(index), own[index].tokens, own[index].rounds) for index in indices)
            sizes = [size for index in indices if (size := own[index].remembered_tokens) is not None]
            yield OrderRow(
                **method.fields,
                first_prompt_index=indices[0],
                prompts=len(indices),
                remembered_tokens=round(fmean(sizes)) if sizes else None,
                rounds=sum(rounds for _, rounds in sums.values()),
                acceptance_length=pooled(sums),
                acceptance_length_ci95=interval(sums) if len(sums) >= LEAST_PROMPTS_TO_TELL else None,
            )
