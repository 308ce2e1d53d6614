"""All texts through each layer in turn."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mtpsim.cache import ELSEWHERE
from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.progress import progress_bar
from mtpsim.targets.layerwise.experts import ExpertQueue, Experts
from mtpsim.targets.layerwise.runner import LayerwiseRunner
from mtpsim.targets.layerwise.spill import TextState, TextStates, ValueFile
from mtpsim.targets.layerwise.stack import Parts, Stop, moved, replacing_forward
from mtpsim.targets.layerwise.tensors import HOST


class Passes:
    def __init__(
        self, runner: LayerwiseRunner, texts: Sequence[Sequence[int]], parts: Parts, states: TextStates, progress: bool
    ) -> None:
        self._runner = runner
        self._stack = runner.stack
        self._given = texts
        self._parts = parts
        self._states = states
        self._progress = progress
        self._handed_over = 0

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        """A text's state is removed once the caller has come back for the next, and no copy of the text is to come."""
        to_come = Counter(map(digest, self._texts()))
        for text in self._texts():
            while (state := self._states.load(text)).layer < len(self._stack.layers):
                self._catch_up()
            yield self._stack.finished(text, state, self._parts)
            self._handed_over += 1
            to_come[digest(text)] -= 1
            if not to_come[digest(text)]:
                self._states.remove(text)

    def _texts(self) -> Iterator[list[int]]:
        for index in range(self._handed_over, len(self._given)):
            yield [int(token) for token in self._given[index]]

    def _catch_up(self) -> None:
        """Take each text from the layer that it has reached to the end. The bar counts a token once for each layer."""
        layers = len(self._stack.layers)
        tokens_at = [0] * (layers + 1)
        for text in self._texts():
            tokens_at[self._states.load(text).layer] += len(text)
        done = sum(layer * tokens for layer, tokens in enumerate(tokens_at))
        with progress_bar("Layers", layers * sum(tokens_at), "tokens", self._progress, done) as bar:
            for layer in range(layers):
                if any(tokens_at[: layer + 1]):
                    bar.set_description(f"Layer {layer + 1} of {layers}", refresh=False)
                    self.run_layer(layer, bar.update)

    def run_layer(self, layer: int, advance: Callable[[int], object]) -> None:
        mixtures = self._runner.experts[layer]
        try:
            with self._runner.holding(layer):
                if len(mixtures) == 1:
                    self._run_mixture(layer, mixtures[0], advance)
                    return
                for text, state in self._waiting_at(layer):
                    self._save(text, state, self._stack.through_layer(text, state, self._parts))
                    advance(len(text))
        except OSError as error:
            place = error.filename or self._states.folder
            remedy = "fix that and run the same command" if error.filename else ELSEWHERE
            raise MtpsimError(f"cannot use {place}: {error.strerror}; {remedy}") from error

    def _waiting_at(self, layer: int) -> Iterator[tuple[list[int], TextState]]:
        for text in self._texts():
            if (state := self._states.load(text)).layer == layer:
                yield text, state

    def _run_mixture(self, layer: int, experts: Experts, advance: Callable[[int], object]) -> None:
        """Every text runs up to the experts, then each expert takes its rows, and then every text runs again.

        The second time, what came before the experts returns its noted output. The bar gives the experts half the time.
        """
        folder = self._states.folder
        neighbours = _neighbours(self._stack.layers[layer], experts.module)
        with closing(ExpertQueue(experts, folder)) as queue, closing(ValueFile(folder)) as paused:

            def enqueue(*args: Tensor, **kwargs: Tensor) -> None:
                queue.add(*args, *kwargs.values())
                raise Stop

            def dequeue(*args: Tensor, **kwargs: Tensor) -> Tensor:
                return queue.take(next(iter([*args, *kwargs.values()])))

            owed = 0
            for text, state in self._waiting_at(layer):
                noted: dict[int, list[Any]] = defaultdict(list)
                with replacing_forward(experts.module, enqueue), ExitStack() as hooks:
                    for index, part in enumerate(neighbours):
                        hooks.enter_context(part.register_forward_hook(partial(_note, noted, index)))
                    self._stack.through_layer(text, state, self._parts)
                paused.append([torch.tensor(text), vars(state), dict(noted)])
                advance(len(text) // 2)
                owed += len(text) - len(text) // 2

            shares = (
                owed * (done + 1) // experts.count - owed * done // experts.count for done in range(experts.count)
            )
            queue.run(lambda: advance(next(shares)))

            for tokens, fields, noted in paused:
                text = tokens.tolist()
                state = TextState(**fields)
                with replacing_forward(experts.module, dequeue), ExitStack() as replaced:
                    for index, outputs in noted.items():
                        repeat = partial(_repeat, iter(outputs), self._stack.device)
                        replaced.enter_context(replacing_forward(neighbours[index], repeat))
                    self._save(text, state, self._stack.through_layer(text, state, Parts((), ())))

    def _save(self, text: list[int], state: TextState, outputs: list[Any]) -> None:
        if not all(leaf.isfinite().all() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)):
            raise MtpsimError(
                f"layer {state.layer} of {self._stack.checkpoint.name} gives values that are not finite; "
                "use --dtype float32, or download its weights again"
            )
        state.layer += 1
        state.outputs = outputs
        self._states.save(text, state)


def _neighbours(part: nn.Module, experts: nn.Module) -> list[nn.Module]:
    """The largest parts of a layer that lie beside its experts and hold a matrix. Norms are quicker to run again."""
    if part is experts or all(weight.dim() < 2 for weight in part.parameters()):
        return []
    if experts not in part.modules():
        return [part]
    return [neighbour for child in part.children() for neighbour in _neighbours(child, experts)]


def _note(noted: dict[int, list[Any]], index: int, _part: nn.Module, _inputs: Any, output: Any) -> None:
    noted[index].append(moved(output, HOST))


def _repeat(outputs: Iterator[Any], device: torch.device, *_: Any, **__: Any) -> Any:
    return moved(next(outputs), device)
