"""The real-time prompt: six photographic corrections, each with a learned strength.

A strength is a constant, plus a multiple of the entropy, plus a multiple of the image row. Eighteen numbers learn
within a few frames, and cannot paint an object into the scene.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from usp_ros.model.masks import resize
from usp_ros.model.network import Network
from usp_ros.model.segformer import Weights


class TonePrompt:
    def __init__(self, network: Network) -> None:
        self._std = network.std

    def initial(self, generator: torch.Generator) -> Weights:
        return {"strengths": torch.zeros(6, 3)}

    def __call__(self, weights: Weights, image: Tensor, entropy: Tensor) -> Tensor:
        """What to add to the normalised image."""
        rows = torch.linspace(-0.3, 0.3, entropy.shape[2], device=image.device)[:, None]
        constant, by_entropy, by_row = weights["strengths"].T[..., None, None]
        strengths = resize(constant + by_entropy * entropy / 2 + by_row * rows, image.shape[2:])
        despeckle, sharpen, dehaze, saturate, lift, expose = strengths.split(1, dim=1)

        # An opening removes what is bright and thin: rain streaks and snowflakes.
        opened = _filter(_filter(image, torch.minimum), torch.maximum)
        edges = opened - _filter(opened, torch.add) / 36
        x = image.addcmul(despeckle, opened - image).addcmul(sharpen, edges, value=2)
        veil = (dehaze * _veil(image)).clamp(max=0.85)
        x = (x - veil) / (1 - veil)
        x = x.addcmul(saturate, x - x.mean(1, keepdim=True))
        x = x.addcmul(lift, x * (1 - x)) * (expose / 2).exp()
        return (x.clamp(0, 1) - image) / self._std


def _filter(image: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combine each 5x5 neighbourhood, its middle row and column twice. Shifts are faster here than pooling."""
    x = F.pad(image, (2, 2, 2, 2), mode="replicate")
    for dim in (2, 3):
        length = image.shape[dim]
        pairs = combine(x.narrow(dim, 0, length + 2), x.narrow(dim, 2, length + 2))
        x = combine(combine(pairs.narrow(dim, 0, length), pairs.narrow(dim, 1, length)), pairs.narrow(dim, 2, length))
    return x


def _veil(image: Tensor) -> Tensor:
    """The darkest value nearby. In clear air some shadow is always near; haze lifts it, by distance and so by row."""
    darkest = F.adaptive_max_pool2d(-image.amin(1, keepdim=True), (30, 40))
    darkest = -F.max_pool2d(darkest, (9, 31), 1, (4, 15))
    return resize(F.avg_pool2d(darkest, 3, 1, 1, count_include_pad=False), image.shape[2:])
