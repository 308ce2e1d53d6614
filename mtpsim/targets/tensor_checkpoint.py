"""A checkpoint that has no folder in transformers' format."""

from typing import Any

from mtpsim.targets.checkpoint import Checkpoint


class TensorCheckpoint(Checkpoint):
    """A subclass gives what the JSON files would hold, the tensors under transformers' names, and the tokenizer."""

    _files: dict[str, dict[str, Any]]

    def read_json(self, file: str) -> dict[str, Any]:
        return self._files.get(file, {})

    def for_transformers(self) -> tuple[Any, dict[str, Any]]:
        import transformers

        generation = self.read_json("generation_config.json")
        return getattr(transformers, self.whole_config.architectures[0]), {
            "pretrained_model_name_or_path": None,
            "state_dict": self._state_dict(),
            "config": self.whole_config,
            "generation_config": transformers.GenerationConfig.from_dict(dict(generation)),
        }

    def _state_dict(self) -> dict[str, Any]:
        return {key: self.tensor(key) for key in self.dtypes}
