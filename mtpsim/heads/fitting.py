"""The least squares that heads' starting weights are fitted with. A weight W stands for the map x @ W.T."""

import torch
from torch import Tensor

from mtpsim.heads.products import linear

LEAST_ROWS_A_COLUMN = 4
SLOW = 0.01  # radians a position. Faster coordinates of a key cannot be matched from far away.
STREAM_SIZE = 2.0  # so large that the optimiser's first steps do not wash the fit out
CARRIED_SIZE = 0.7


def centred(x: Tensor) -> Tensor:
    return x - x.mean(0)


def _damped(squares: Tensor, share: float = 0.01) -> Tensor:
    size = squares.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    return squares + (share * size + 1e-12) * torch.eye(squares.shape[-1], device=squares.device)


def ridge(x: Tensor, y: Tensor) -> Tensor:
    """The weight that takes x near to y."""
    weight: Tensor = torch.linalg.solve(_damped(x.T @ x), x.T @ y).T
    return weight


def axes(x: Tensor) -> Tensor:
    """The principal ones, as rows, the largest first."""
    found: Tensor = torch.linalg.eigh((x.T @ x / len(x)).cpu())[1].T.flip(0).to(x.device)  # MPS has no eigh
    return found


def whitened(weight: Tensor, x: Tensor) -> Tensor:
    """A weight that tells as much of x, in outputs that are uncorrelated and of unit size."""
    made = linear(x, weight)
    spread = torch.linalg.cholesky(_damped(made.T @ made / len(made)))
    even: Tensor = torch.linalg.solve_triangular(spread, weight, upper=False)
    return even


def with_carried(weight: Tensor, x: Tensor, carried: Tensor) -> Tensor:
    """`weight`, with the least used directions of its output given over to the outputs of `carried`."""
    idle = axes(linear(x, weight))[-len(carried) :]
    return weight + idle.T @ (CARRIED_SIZE * whitened(carried, x) - idle @ weight)


def matching_queries(x: Tensor, keys: Tensor, head_size: int) -> Tensor:
    """A weight [KV heads, coordinates, width of x] whose queries find `keys`, [rows, KV heads, coordinates].

    Under Gaussian errors, such a query's score for a key grows with the likelihood that it is the one predicted.
    """
    predictor = ridge(x, keys.flatten(1))
    errors = keys - linear(x, predictor).view_as(keys)
    spread = _damped(torch.einsum("nhi,nhj->hij", errors, errors) / len(errors), 0.05)
    matched: Tensor = head_size**0.5 * torch.linalg.solve(spread, predictor.unflatten(0, keys.shape[1:]))
    return matched
