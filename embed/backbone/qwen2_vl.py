"""Qwen2-VL, whose positions have three axes: time, row and column."""

from typing import Any

import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from embed.backbone.vision import Images, ImageTokens, Positions, Vision


class Qwen2VL(Vision):
    """Qwen2-VL's vision tower, which merges each square of patches into one token."""

    opening = "<|vision_start|>"
    closing = "<|vision_end|>"
    depth_field = "depth"
    processor = Qwen2VLImageProcessorPil

    @staticmethod
    def get_token_side(config: Any) -> int:
        """Returns the side, in pixels, of the patches that merge into one token."""
        return int(config.vision_config.patch_size * config.vision_config.spatial_merge_size)

    def encode_images(self, images: Images) -> ImageTokens:
        """Cuts normalised images into patches, and runs the tower on them."""
        config = self.model.config.vision_config
        batch = len(images)
        # The patches that merge into one token must be consecutive.
        axis = self.tokens_per_side, config.spatial_merge_size, config.patch_size
        patches = images.reshape(batch, 3, *axis, *axis).permute(0, 2, 5, 3, 6, 1, 4, 7)
        # The tower takes video, so a still image is repeated as its frames.
        frames = torch.stack([patches] * config.temporal_patch_size, dim=-3)
        side = self.tokens_per_side * config.spatial_merge_size
        grids = torch.tensor([[1, side, side]] * batch, device=images.device)
        output = self.model.visual(frames.reshape(batch * side**2, -1), grid_thw=grids)
        return output.pooler_output.reshape(batch, self.tokens, -1)

    def compute_positions(self, start: int, batch: int, length: int) -> Positions:
        """Returns the time, row and column of `length` tokens, of which the image's come first."""
        token = torch.arange(self.tokens)
        image = torch.stack(
            [torch.zeros_like(token), token // self.tokens_per_side, token % self.tokens_per_side]
        )
        # Text has the same position on every axis, and starts after the image's maximum.
        text = self.tokens_per_side + torch.arange(length - self.tokens).expand(3, -1)
        positions = start + torch.cat([image, text], dim=1).to(self.model.device)
        return positions[:, None].expand(-1, batch, -1)
