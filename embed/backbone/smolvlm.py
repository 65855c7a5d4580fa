"""SmolVLM, and Idefics3, whose architecture it has."""

from typing import Any

from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from embed.backbone.vision import Images, ImageTokens, Vision


class SmolVLM(Vision):
    # The framing of an image that has not been split into tiles.
    opening = "<fake_token_around_image><global-img>"
    closing = "<fake_token_around_image>"
    depth_field = "num_hidden_layers"
    processor = Idefics3ImageProcessorPil

    @staticmethod
    def token_side(config: Any) -> int:
        return int(config.vision_config.patch_size * config.scale_factor)

    def encode(self, images: Images) -> ImageTokens:
        # The tower spreads a small image's patches evenly over its table of positions.
        return self.model.connector(self.model.vision_model(images).last_hidden_state)
