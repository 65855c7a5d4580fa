"""The family-specific part of a backbone: encoding an image as tokens."""

import abc
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int, UInt8

Images = Float[torch.Tensor, "batch 3 side side"]
ImageTokens = Float[torch.Tensor, "batch tokens width"]
Positions = Int[torch.Tensor, "axes batch length"]


class Vision(abc.ABC):
    """Encodes square images of `side` pixels. Each family of backbones has a subclass."""

    opening: str  # the delimiters of an image's tokens
    closing: str
    depth_field: str  # of the vision config
    processor: Any  # transformers' image processor; the Pillow one, which needs no torchvision

    def __init__(self, model: Any, directory: Path, side: int) -> None:
        self.model = model
        self.token: int = model.config.image_token_id
        self.tokens_per_side = side // self.get_token_side(model.config)
        self.tokens = self.tokens_per_side**2
        # Only its settings are used: it would resize the image, and so blend the variables' rows.
        settings = self.processor.from_pretrained(directory)
        self._pixel_scale = 1 / settings.rescale_factor if settings.do_rescale else 1
        self._mean = np.array(settings.image_mean if settings.do_normalize else 0)
        self._std = np.array(settings.image_std if settings.do_normalize else 1)

    def embed_images(self, pixels: UInt8[np.ndarray, "batch side side 3"]) -> ImageTokens:
        """Normalises `pixels` as the backbone expects, and returns the language model's inputs."""
        values = ((pixels / self._pixel_scale - self._mean) / self._std).astype(np.float32)
        images = torch.as_tensor(values, device=self.model.device).permute(0, 3, 1, 2)
        return self.encode_images(images.to(self.model.dtype))

    @staticmethod
    @abc.abstractmethod
    def get_token_side(config: Any) -> int:
        """The side, in pixels, of the square that one token covers."""

    @abc.abstractmethod
    def encode_images(self, images: Images) -> ImageTokens:
        """The language model's inputs for normalised images."""

    def compute_positions(self, start: int, batch: int, length: int) -> Positions | None:
        """Position ids of the image tokens and the text after, from `start`; None if sequential."""
        return None
