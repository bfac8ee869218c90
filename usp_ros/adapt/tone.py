"""The real-time prompt: six photographic corrections, each with a learned strength.

A strength is a constant, plus a multiple of the entropy, plus a multiple of the image row. Eighteen numbers learn
within a few frames, and cannot paint an object into the scene.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from usp_ros.model.network import Network
from usp_ros.model.segmenter import Weights


class TonePrompt:
    def __init__(self, network: Network) -> None:
        self._std = network.std

    def initial(self, generator: torch.Generator) -> Weights:
        return {"strengths": torch.zeros(6, 3)}

    def __call__(self, weights: Weights, image: Tensor, entropy: Tensor) -> Tensor:
        """What to add to the normalised image."""
        rows = torch.linspace(-0.3, 0.3, entropy.shape[2], device=image.device)[:, None]
        constant, by_entropy, by_row = weights["strengths"].T[..., None, None]
        strengths = (constant + by_entropy * entropy / 2 + by_row * rows).split(1, dim=1)
        despeckle, sharpen, dehaze, saturate, lift, expose = (_enlarge(each, image) for each in strengths)

        # Filters run on bytes, a quarter of the memory. An opening removes what is bright and thin: rain and snow.
        pixels = (255 * image).round_().short().byte()  # torch is slow from floats straight to bytes
        opened = _filter(_filter(pixels, torch.minimum), torch.maximum)
        blur = _filter(opened.short(), torch.add).sub_(opened, alpha=36)
        x = image.addcmul(despeckle, pixels - opened, value=-1 / 255).addcmul_(sharpen, blur, value=-2 / 36 / 255)
        veil = (dehaze * _veil(pixels)).clamp(max=0.85)
        x = x.sub_(veil).div_(1 - veil)
        x = x.lerp(x.mean(1, keepdim=True), -saturate)
        x = x.addcmul(lift, x.addcmul(x, x, value=-1)).mul_((expose / 2).exp())
        return x.clamp_(0, 1).sub_(image).div_(self._std)


def _enlarge(maps: Tensor, image: Tensor) -> Tensor:
    """Bilinear, to the image's size. From so small a map, two matrix products are quicker, most of all backwards."""
    down, across = (
        F.interpolate(torch.eye(small, device=maps.device)[None], large, mode="linear")[0]
        for small, large in zip(maps.shape[2:], image.shape[2:], strict=True)
    )
    return down.T @ maps @ across


def _filter(image: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combine each 5x5 neighbourhood, its middle row and column twice. Shifts are faster here than pooling."""
    x = image
    for dim in (2, 3):
        length = image.shape[dim]
        first, last = x.narrow(dim, 0, 1), x.narrow(dim, -1, 1)
        x = torch.cat([first, first, x, last, last], dim)
        pairs = combine(x.narrow(dim, 0, length + 2), x.narrow(dim, 2, length + 2))
        x = combine(combine(pairs.narrow(dim, 0, length), pairs.narrow(dim, 1, length)), pairs.narrow(dim, 2, length))
    return x


def _veil(pixels: Tensor) -> Tensor:
    """The darkest value nearby. In clear air some shadow is always near; haze lifts it, by distance and so by row."""
    red, green, blue = pixels.split(1, dim=1)
    darkest = F.adaptive_max_pool2d(red.minimum(green).minimum(blue).float().neg_(), (30, 40))
    darkest = F.max_pool2d(darkest, (9, 31), 1, (4, 15)) / -255
    return _enlarge(F.avg_pool2d(darkest, 3, 1, 1, count_include_pad=False), pixels)
