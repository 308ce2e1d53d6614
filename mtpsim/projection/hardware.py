"""GPUs, by their nominal figures."""

import math
import os
from dataclasses import MISSING, dataclass, fields
from pathlib import Path

from mtpsim.errors import MtpsimError
from mtpsim.files import read_user_object


@dataclass(frozen=True)
class Gpu:
    """Operations are dense. A GPU without fp8 or fp4 stores such weights, and multiplies in a wider type."""

    name: str
    memory_gb: float
    bandwidth_tb_s: float
    bf16_tflops: float
    fp8_tflops: float | None = None
    fp4_tflops: float | None = None
    link_gb_s: float | None = None  # to the other GPUs, one way

    def operations_a_second(self, precision: str) -> float:
        fp8 = self.fp8_tflops or self.bf16_tflops
        return (
            1e12
            * {"bf16": self.bf16_tflops, "fp8": fp8, "fp4": self.fp4_tflops or fp8, "int4": self.bf16_tflops}[precision]
        )


# From the system files of github.com/ai-dynamo/aiconfigurator 0.12, but for the RTX 4090. Memory is in 10^9 bytes.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", 85.9, 2.039, 312, link_gb_s=300),
        Gpu("h100", 85.9, 3.35, 989, 1979, link_gb_s=450),
        Gpu("h200", 151.4, 4.8, 989, 1979, link_gb_s=450),
        Gpu("b200", 193.3, 7.7, 2250, 4500, 9000, 900),
        Gpu("gb300", 298, 8, 2500, 5000, 15000, 900),
        Gpu("l40s", 48.3, 0.864, 362, 733, link_gb_s=32),
        Gpu("rtx4090", 24, 1.008, 165, 330, link_gb_s=32),
    )
}


def load_gpu(gpu: str | os.PathLike[str]) -> Gpu:
    path = Path(gpu).expanduser()
    if not path.is_file():
        if str(gpu).lower() not in GPUS:
            raise MtpsimError(f"unknown GPU {str(gpu)!r}; give one of {', '.join(GPUS)}, or a JSON or TOML file")
        return GPUS[str(gpu).lower()]
    given = {key.strip().lower(): value for key, value in read_user_object(path).items() if value is not None}
    name = str(given.pop("name", path.stem))
    figures = fields(Gpu)[1:]
    known = [figure.name for figure in figures]
    for key, value in given.items():
        if key not in known:
            raise MtpsimError(f"{path} has an unknown field {key!r}; use name, {', '.join(known)}")
        if type(value) not in (int, float) or not 1e-6 < value < 1e9 or not math.isfinite(value):
            raise MtpsimError(f"{path} has {key} {str(value)[:40]!r}; give a positive number in that field's unit")
    if lacking := [figure.name for figure in figures if figure.default is MISSING and figure.name not in given]:
        raise MtpsimError(f"{path} lacks {' and '.join(lacking)}; add what is missing")
    return Gpu(name, **given)
