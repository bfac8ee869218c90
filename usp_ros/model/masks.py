"""From logits to a full-size mask and to entropy."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def entropy(logits: Tensor) -> Tensor:
    """Shannon entropy over ln(classes), as (batch, 1, height, width) in 0..1."""
    # Classes first: with so few of them, reducing across channels-last memory is several times slower.
    logs = logits.contiguous().log_softmax(1)
    return ((logs.exp() * logs).sum(1, keepdim=True) / -math.log(logits.shape[1])).clamp(0, 1)


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear")


def stretching(small: int, large: int, like: Tensor) -> Tensor:
    """The (large, small) matrix of linear interpolation. As products, enlarging is quicker, most of all backwards."""
    small, large = int(small), int(large)  # while a graph is traced, sizes are tensors
    sources = ((torch.arange(large, device=like.device) + 0.5) * (small / large) - 0.5).clamp(0, small - 1)
    return (1 - (sources[:, None] - torch.arange(small, device=like.device)).abs()).relu().to(like.dtype)


def full_mask(logits: Tensor, height: int, width: int) -> Tensor:
    """The argmax of (1, class, rows, columns) logits after bilinear upsampling, as bytes."""
    if not logits.is_cpu or 2 * logits.shape[2] > height or 2 * logits.shape[3] > width:
        return resize(logits, (height, width))[0].max(0).indices.to(torch.uint8)
    return torch.from_numpy(_mask_by_cells(logits[0].permute(1, 2, 0).contiguous().numpy(), height, width))


class _Axis(NamedTuple):
    """Output pixels, grouped by the cell between two neighbouring logits in which they lie."""

    counts: np.ndarray  # (cell,)
    pixels: np.ndarray  # (place in cell, cell); a short cell repeats its last pixel
    shares: np.ndarray  # (place in cell, cell): the weight of the cell's far side


@lru_cache(maxsize=16)
def _axis(logits: int, pixels: int) -> _Axis:
    position = (np.arange(pixels) + 0.5) * logits / pixels - 0.5
    cell = np.floor(position).astype(int) + 1
    counts = np.bincount(cell, minlength=logits + 1)
    members = np.cumsum(counts) - counts + np.minimum(np.arange(counts.max())[:, None], counts - 1)
    return _Axis(counts, members, (position - (cell - 1)).astype(np.float32)[members])


def _mask_by_cells(logits: np.ndarray, height: int, width: int) -> np.ndarray:
    """Interpolation is linear, so a class that wins at a cell's four corners wins all of it.

    Only the other cells are interpolated, and in each only the classes that can win somewhere.
    """
    rows, columns = _axis(logits.shape[0], height), _axis(logits.shape[1], width)
    winners = np.pad(logits.argmax(2).astype(np.uint8), 1, mode="edge")
    first = winners[:-1, :-1]
    mask = first.repeat(columns.counts, axis=1).repeat(rows.counts, axis=0)
    down, across = np.nonzero((first != winners[:-1, 1:]) | (first != winners[1:, :-1]) | (first != winners[1:, 1:]))
    if not len(down):
        return mask

    corner_rows, corner_columns = down + np.array([[0], [0], [1], [1]]), across + np.array([[0], [1], [0], [1]])
    places = (corner_rows - 1).clip(0, len(logits) - 1) * logits.shape[1] + (corner_columns - 1).clip(
        0, logits.shape[1] - 1
    )
    corners = logits.reshape(-1, logits.shape[2]).take(places, axis=0).transpose(0, 2, 1).copy()  # corner, class, cell
    cells = np.arange(len(down))
    possible = np.ones(corners.shape[1:], bool)
    for winner in winners[corner_rows, corner_columns]:
        possible &= (corners >= corners[:, winner, cells][:, None]).any(0)

    # With the most contested cells first, each further round works on a shorter prefix.
    rivals = possible.sum(0)
    order = np.argsort(-rivals, kind="stable")
    down, across, possible = down[order], across[order], possible.T[order]
    row_share, column_share = rows.shares.take(down, axis=1)[:, None], columns.shares.take(across, axis=1)
    best = np.full((len(row_share), *column_share.shape), -np.inf, np.float32)
    chosen = np.zeros(best.shape, np.uint8)
    for rank in range(rivals.max()):
        count = np.count_nonzero(rivals > rank)
        candidate = possible[:count].argmax(1)
        possible[cells[:count], candidate] = False
        a, b, c, d = corners[:, candidate, order[:count]]
        top = a + (b - a) * column_share[:, :count]
        score = (c + (d - c) * column_share[:, :count] - top) * row_share[..., :count]
        score += top
        # Candidates come in rising order, so the last one to lead is the largest.
        leads = (score > best[..., :count]) * candidate.astype(np.uint8)
        np.maximum(chosen[..., :count], leads, out=chosen[..., :count])
        np.maximum(best[..., :count], score, out=best[..., :count])
    targets = (rows.pixels.take(down, axis=1) * width)[:, None] + columns.pixels.take(across, axis=1)
    mask.reshape(-1)[targets] = chosen
    return mask
