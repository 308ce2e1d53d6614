"""One head in training, with its optimiser."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from mtpsim.errors import MtpsimError
from mtpsim.heads.base import Head
from mtpsim.targets.model import Model
from mtpsim.training.batch import Batch, sample_of
from mtpsim.training.conversation import Conversation
from mtpsim.training.objective import Objective
from mtpsim.training.optimiser import RotatedAdam, WeightAverage
from mtpsim.training.recipe import Recipe
from mtpsim.training.spec import HeadSpec
from mtpsim.training.vocabulary import common_tokens, reserved_tokens


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The caller's own random numbers go on afterwards as they would have, on every device."""
    with torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        yield


class Learner:
    def __init__(self, spec: HeadSpec, recipe: Recipe, target: Model, seed: int) -> None:
        self.spec = spec
        self.recipe = recipe
        self._target = target
        self._seed = seed
        design = spec.design(target)
        self._needs = spec.needs(target)
        with _seeded(seed, target.device):
            self.head: Head = spec.architecture.head_class(design)
        self.head.attach(target)
        self._earlier = None
        if spec.parent:
            weights = spec.parent.module().state_dict()
            self._earlier = weights["vocabulary"]
            if not self.head.keeps_vocabulary:
                weights["vocabulary"] = self.head.vocabulary
            self.head.load_state_dict(weights)
        else:
            for index, (layer, _) in enumerate(design.reads):
                self.head.key_order[index], self.head.frequencies[index] = target.rotations[layer]
        self._reserved = reserved_tokens(target.tokenizer, design.vocabulary_size)
        self._optimiser = RotatedAdam(self.head.parameters(), recipe.learning_rate, recipe.weight_decay)
        self.average = WeightAverage(self.head)

    @torch.no_grad()
    def start(self, conversations: Sequence[Conversation]) -> None:
        """Fit a new head's starting weights to the corpus's first conversations."""
        if not self.spec.parent:
            sample = sample_of([talk.narrowed(self._needs) for talk in conversations], self.head, self._target)
            with _seeded(self._seed, self._target.device):
                self.head.initialise(self._target, sample)
        self.head.to(self._target.device).train()

    def choose_vocabulary(self, counts: Tensor) -> None:
        if self._earlier is not None and self.head.keeps_vocabulary:
            return
        self.head.vocabulary.copy_(common_tokens(counts, len(self.head.vocabulary), self._reserved, self._earlier))

    def step(self, conversations: Sequence[Conversation], number: int, done: float, level: float) -> float:
        """Update the head at `level` times the top rate, with the share `done` of the training behind it."""
        head = self.head
        recipe = self.recipe
        batch = Batch.of([talk.narrowed(self._needs) for talk in conversations], head, self._target)
        with _seeded((self._seed + number) % 2**63, self._target.device):  # for a head with dropout
            is_unrolled = done >= recipe.unroll_from
            objective = Objective(self._target, head.vocabulary, batch, recipe, is_unrolled, head.own_output)
            loss = objective.loss(head)
        if not loss.isfinite():
            raise MtpsimError(
                f"the loss is {loss.item()} at step {number}; try another --seed or a lower --learning-rate"
            )
        self._optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        self._optimiser.param_groups[0]["lr"] = level * recipe.learning_rate
        self._optimiser.step()
        head.after_update(objective.steps)
        if number >= recipe.average_from:
            self.average.take_in(number - recipe.average_from)
        return loss.item()

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"head/{name}": tensor for name, tensor in self.head.state_dict().items()}
        tensors |= {f"average/{name}": weight for name, weight in self.average.weights.items()}
        for name, weight in self.head.named_parameters():
            tensors |= {f"{name}/{key}": torch.as_tensor(value) for key, value in self._optimiser.state[weight].items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for path, tensor in tensors.items():
            group, key = path.split("/")
            groups.setdefault(group, {})[key] = tensor.to(self._target.device)
        self.head.to(self._target.device).train().load_state_dict(groups["head"])
        self.average.weights = groups.get("average", {})
        for name, weight in self.head.named_parameters():
            if name in groups:
                self._optimiser.state[weight] = {**groups[name], "count": int(groups[name]["count"])}
