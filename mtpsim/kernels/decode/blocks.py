"""Weights in blocks of 32 with a scale each, byte for byte as GGUF's Q8_0 and Q4_0 hold them."""

from dataclasses import dataclass

import numpy as np

BLOCK_VALUES = 32
SCALE_BYTES = 2


def block_bytes(bits: int) -> int:
    return SCALE_BYTES + BLOCK_VALUES * bits // 8


@dataclass(frozen=True)
class Blocks:
    """A block is a float16 scale and then its values.

    With 8 bits they are signed bytes. With 4, byte i holds value i in its low half and value i + 16 in its high half,
    each with 8 added.
    """

    bits: int
    data: np.ndarray  # uint8, [rows, the bytes of a row's blocks]

    @classmethod
    def of(cls, bits: int, scales: np.ndarray, values: np.ndarray) -> "Blocks":
        """From float16 scales [rows, blocks] and int8 values [rows, blocks, 32]."""
        if bits == 4:
            low, high = np.split(values + 8, 2, axis=2)
            values = low | high << 4
        data = np.concatenate([scales[..., None].view(np.uint8), values.view(np.uint8)], axis=2)
        return cls(bits, data.reshape(len(data), -1))

    def __len__(self) -> int:
        return len(self.data)

    @property
    def shape(self) -> tuple[int, int]:
        """Of the matrix that it stands for."""
        return len(self), self.data.shape[1] // block_bytes(self.bits) * BLOCK_VALUES

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of the scales and of the values, each [rows, blocks, bytes]."""
        blocks = self.data.reshape(len(self), -1, block_bytes(self.bits))
        return blocks[..., :SCALE_BYTES], blocks[..., SCALE_BYTES:]

    def in_eight_bits(self) -> "Blocks":
        """The very same weights."""
        if self.bits == 8:
            return self
        scales, values = self.split()
        signed = np.concatenate([values & 15, values >> 4], axis=2).view(np.int8) - 8
        return Blocks.of(8, scales.view(np.float16)[..., 0], signed)
