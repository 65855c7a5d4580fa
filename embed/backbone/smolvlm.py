"""SmolVLM, and Idefics3, whose architecture it has."""

from typing import Any

from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from embed.backbone.vision import Images, ImageTokens, Vision


class SmolVLM(Vision):
    """SmolVLM's vision tower and connector, applied to one untiled image."""

    # The framing of an image that has not been split into tiles.
    opening = "<fake_token_around_image><global-img>"
    closing = "<fake_token_around_image>"
    depth_field = "num_hidden_layers"
    processor = Idefics3ImageProcessorPil

    @staticmethod
    def get_token_side(config: Any) -> int:
        """Returns the side, in pixels, of the patches that the connector merges into one token."""
        return int(config.vision_config.patch_size * config.scale_factor)

    def encode_images(self, images: Images) -> ImageTokens:
        """Runs the tower and then the connector on normalised images."""
        # The tower spreads a small image's patches evenly over its table of positions.
        return self.model.connector(self.model.vision_model(images).last_hidden_state)
