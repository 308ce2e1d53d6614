"""Operations on addresses that numba lacks."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic
def floats_at(_typing: Any, address: Any) -> Any:
    """An address as a pointer to float32."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> Any:
        return b.inttoptr(args[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), emit


@intrinsic
def integers_at(_typing: Any, address: Any) -> Any:
    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> Any:
        return b.inttoptr(args[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


@intrinsic
def store_half(_typing: Any, address: Any, value: Any) -> Any:
    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        b.store(b.fptrunc(args[1], ir.HalfType()), b.inttoptr(args[0], ir.HalfType().as_pointer()))

    return types.void(types.int64, types.float32), emit


@intrinsic
def load_half(_typing: Any, address: Any) -> Any:
    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> Any:
        return b.fpext(b.load(b.inttoptr(args[0], ir.HalfType().as_pointer())), ir.FloatType())

    return types.float32(types.int64), emit
