"""The few image transforms that the jobs need, with the steps that torchvision's take on PIL."""

import math

import numpy as np
import torch
from PIL import Image, ImageOps


def _uniform(low: float, high: float) -> float:
    return torch.empty(1).uniform_(low, high).item()


def _up_to(most: int) -> int:
    return torch.randint(most + 1, (1,)).item()


def random_crop(image: Image.Image, size: int, padding: int) -> Image.Image:
    image = ImageOps.expand(image, padding)
    left, top = _up_to(image.width - size), _up_to(image.height - size)
    return image.crop((left, top, left + size, top + size))


def random_resized_crop(image: Image.Image, size: int, least_area: float) -> Image.Image:
    for _ in range(10):
        area = image.width * image.height * _uniform(least_area, 1)
        aspect = math.exp(_uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if width <= image.width and height <= image.height:
            left, top = _up_to(image.width - width), _up_to(image.height - height)
            image = image.crop((left, top, left + width, top + height))
            break
    return resize(image, size)


def resize(image: Image.Image, size: int) -> Image.Image:
    return image.resize((size, size), Image.Resampling.BILINEAR)


def random_flip(image: Image.Image) -> Image.Image:
    return ImageOps.mirror(image) if torch.rand(1) < 0.5 else image


def random_rotation(image: Image.Image, degrees: float) -> Image.Image:
    return image.rotate(_uniform(-degrees, degrees))


def to_tensor(image: Image.Image) -> torch.Tensor:
    pixels = torch.from_numpy(np.array(image)).view(image.height, image.width, -1)
    return pixels.permute(2, 0, 1).contiguous().float().div(255)


def normalize(pixels: torch.Tensor, mean: list[float], deviation: list[float]) -> torch.Tensor:
    return (pixels - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(deviation).view(-1, 1, 1)
