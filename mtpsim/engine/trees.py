"""Trees of drafts, grown a level at a time from the likeliest paths."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

from mtpsim.policy import USUAL_ACCEPTANCE, CostModel

WIDEST_STEP = 4  # nodes that one step of the drafter extends
FURTHER_ROW = 0.3  # what each of them after the first costs, in steps


@dataclass(eq=False, slots=True)
class Node:
    sequence: int  # in the batch
    parent: "Node | None" = None  # the root has none, and stands for the last verified token
    token: int = -1
    prob: float = 1.0  # of its whole path, by the drafter's confidence


class Tree(NamedTuple):
    """Row 0 is the last verified token, and row i + 1 is `tokens[i]`. Likelier nodes come first."""

    tokens: list[int]
    parents: list[int]  # rows
    steps: int  # that the drafter took

    def follow(self, choose: Callable[[int, list[int]], int]) -> tuple[list[int], list[int], list[int]]:
        """Walk down for as long as the token that the target chooses after a row is a child of it.

        `choose` gets the row, and the tokens on the path to it.
        Returns the rows passed, the tokens chosen, and the path's drafts with the likeliest of any that were rejected.
        """
        rows = [0]
        emitted = list[int]()
        while True:
            emitted.append(choose(rows[-1], emitted))
            children = {self.tokens[at]: at + 1 for at, parent in enumerate(self.parents) if parent == rows[-1]}
            if emitted[-1] not in children:
                return rows, emitted, [*emitted[:-1], *list(children)[:1]]
            rows.append(children[emitted[-1]])


# For each of some nodes of one level, in the order of their sequences: the likeliest next tokens, with probabilities.
Extend = Callable[[Sequence[Node]], Sequence[Sequence[tuple[int, float]]]]


def grow(
    extend: Extend, size: int, depths: Sequence[int], cost_model: CostModel | None, widest: int = WIDEST_STEP
) -> list[Tree]:
    """For each sequence, the `size` likeliest nodes that it finds within its depth.

    A step extends at most `widest` of them. If that is `size`, it finds the likeliest of all, as DDTree does.
    With a cost model, the trees share one budget, and keep as many of those nodes as pay.
    """
    best: list[list[Node]] = [[] for _ in depths]
    steps = [0] * len(depths)
    costs = [cost_model.verifying(count) for count in range(size * len(depths) + 1)] if cost_model else []
    level = [Node(sequence) for sequence, depth in enumerate(depths) if depth]
    while level := _worth_extending(level, best, costs, cost_model) if cost_model else level:
        fresh: dict[int, list[Node]] = {}
        for parent, children in zip(level, extend(level), strict=True):
            nodes = [Node(parent.sequence, parent, token, parent.prob * prob) for token, prob in children]
            fresh.setdefault(parent.sequence, []).extend(nodes)
        level = []
        for sequence, nodes in fresh.items():
            steps[sequence] += 1
            kept = best[sequence] = _likeliest_first(best[sequence] + nodes)[:size]
            bar = kept[-1].prob if len(kept) == size else 0.0
            if steps[sequence] < depths[sequence]:
                level += [node for node in kept if node in nodes and node.prob > bar][:widest]
    if cost_model:
        every = _likeliest_first(chain(*best))
        profits = _profits([node.prob for node in every], costs)
        paying = set(every[: profits.index(max(profits))])
        best = [[node for node in nodes if node in paying] for nodes in best]
    return list(map(_as_tree, best, steps))


def _likeliest_first(nodes: Iterable[Node]) -> list[Node]:
    """The sort is stable, so a parent precedes its child."""
    return sorted(nodes, key=lambda node: -node.prob)


def _as_tree(nodes: list[Node], steps: int) -> Tree:
    rows: dict[Node | None, int] = {node: row for row, node in enumerate(nodes, start=1)}
    return Tree([node.token for node in nodes], [rows.get(node.parent, 0) for node in nodes], steps)


def _worth_extending(level: list[Node], best: list[list[Node]], costs: list[float], model: CostModel) -> list[Node]:
    """The likeliest nodes of a level, for as long as each one's hoped-for child pays for its row of the step."""
    probs = sorted((node.prob for node in chain(*best)), reverse=True)
    profit = max(_profits(probs, costs))
    further_row = model.further_sequence or FURTHER_ROW * model.step
    chosen: list[Node] = []
    surplus = further_row - model.step
    for node in _likeliest_first(level):
        probs = sorted([*probs, USUAL_ACCEPTANCE * node.prob], reverse=True)
        gain = max(_profits(probs, costs)) - profit
        if gain <= further_row:
            break
        chosen.append(node)
        profit += gain
        surplus += gain - further_row
    return sorted(chosen, key=lambda node: node.sequence) if surplus > 0 else []


def _profits(probs: Sequence[float], costs: Sequence[float]) -> list[float]:
    """Of verifying the first 0, 1, 2 ... nodes."""
    return [gain - cost for gain, cost in zip(accumulate(probs, initial=0.0), costs, strict=False)]
