"""One sample through stock transformers: its own template, processor, positions and every layer."""

import json

import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil


class PlainForward:
    def __init__(self, directory):
        self.directory = directory
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        if (path := directory / "chat_template.json").exists():
            self.tokenizer.chat_template = json.loads(path.read_text())["chat_template"]
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            directory, dtype=torch.float32
        ).model

    def __call__(self, spec, sample_input):
        """The whole chat as text, and the stored layer's states."""
        own = "".join(sample_input.notes + sample_input.statistics)
        content = [{"type": "text", "text": spec.fixed_text}] * bool(spec.fixed_text)
        content += [{"type": "image"}] * (sample_input.pixels is not None)
        text = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": [*content, {"type": "text", "text": own}]}],
            add_generation_prompt=True,
            tokenize=False,
        )
        if sample_input.pixels is None:
            inputs = self.tokenize(text)
        else:
            process = self.qwen2_vl if self.model.config.model_type == "qwen2_vl" else self.smolvlm
            inputs = process(text, Image.fromarray(sample_input.pixels))
        with torch.no_grad():
            states = self.model(**inputs, output_hidden_states=True).hidden_states
        return self.tokenizer.decode(inputs["input_ids"][0]), states[spec.config.layer][0].numpy()

    def tokenize(self, text):
        return dict(self.tokenizer(text, add_special_tokens=False, return_tensors="pt"))

    def smolvlm(self, text, image):
        config = self.model.config
        tokens = (image.width // config.vision_config.patch_size // config.scale_factor) ** 2
        # Left to itself, it would enlarge the image to the tower's full size.
        images = Idefics3ImageProcessorPil.from_pretrained(
            self.directory, do_resize=False, do_image_splitting=False
        )
        images.max_image_size = {"longest_edge": image.width}
        processor = transformers.Idefics3Processor(images, self.tokenizer, image_seq_len=tokens)
        return processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt")

    def qwen2_vl(self, text, image):
        # Its processor of text and images together needs torchvision.
        images = Qwen2VLImageProcessorPil.from_pretrained(self.directory)
        inputs = dict(images([image], return_tensors="pt"))
        tokens = int(inputs["image_grid_thw"].prod()) // images.merge_size**2
        inputs |= self.tokenize(text.replace("<|image_pad|>", "<|image_pad|>" * tokens))
        kinds = inputs["input_ids"] == self.model.config.image_token_id
        return inputs | {"mm_token_type_ids": kinds.int()}
