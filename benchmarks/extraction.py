"""Seconds per sample of `embed.extract`, against one stock transformers call per sample.

    python benchmarks/extraction.py --config activity [--data PATH]

The stock call has image splitting off, a 512 x 512 image, wordy statistics and every layer of
both towers, in the same precision. It is SmolVLM's: Qwen2-VL's stock processor needs torchvision.
"""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from embed.backbone import Backbone
from embed.backbone.torch_devices import get_precision_options
from embed.extraction import extract_tokens
from mmists_jax.cli import options, runner
from mmists_jax.config import load_config
from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.spec import EmbeddingSpec
from mmists_jax.preprocessing.dataset_builder import load_dataset

ROUNDS = 3
OUR_SAMPLES = 120
STOCK_SAMPLES = 2


class Stock:
    def __init__(self, spec: EmbeddingSpec, backbone: Backbone) -> None:
        config = dataclasses.replace(spec.config, image_size=512, statistics="wordy")
        self.spec = dataclasses.replace(spec, config=config)
        self.processor = transformers.AutoProcessor.from_pretrained(backbone.directory)
        dtype = get_precision_options(config.precision, backbone.device)["dtype"]
        self.model = transformers.AutoModel.from_pretrained(backbone.directory, dtype=dtype)
        self.model.to(backbone.device)

    def __call__(self, samples: WindowSet) -> None:
        for index in range(len(samples)):
            sample_input = self.spec.build_sample_input(samples, index)
            texts = self.spec.fixed_text, "".join(sample_input.notes + sample_input.statistics)
            before, after = ({"type": "text", "text": text} for text in texts)
            images = [] if sample_input.pixels is None else [Image.fromarray(sample_input.pixels)]
            content = [before, *({"type": "image"} for _ in images), after]
            chat = [{"role": "user", "content": content}]
            inputs = self.processor(
                text=self.processor.apply_chat_template(chat, add_generation_prompt=True),
                images=images or None,
                do_image_splitting=False,
                return_tensors="pt",
            )
            with torch.inference_mode():
                output = self.model(**inputs.to(self.model.device), output_hidden_states=True)
            output.hidden_states[self.spec.config.layer].cpu()


def main() -> None:
    parser = options.Parser("benchmarks.extraction", __doc__)
    parser.add_source()
    arguments = parser.parse_args()
    config = load_config(arguments.config, options.get_source_settings(arguments))
    dataset = load_dataset(config.data)
    spec = EmbeddingSpec(config.embed, config.data.description, dataset.task)
    backbone = Backbone(spec)
    stock = Stock(spec, backbone)
    stock(dataset.samples[:1])

    mmists_seconds = []
    stock_seconds = []
    random = np.random.default_rng(0)
    for _ in range(ROUNDS):
        samples = dataset.samples[random.permutation(len(dataset.samples))[:OUR_SAMPLES]]
        with tempfile.TemporaryDirectory() as directory:
            started = time.perf_counter()
            extract_tokens(spec, samples, Path(directory), lambda _: backbone)
            mmists_seconds.append((time.perf_counter() - started) / len(samples))
        started = time.perf_counter()
        stock(samples[:STOCK_SAMPLES])
        stock_seconds.append((time.perf_counter() - started) / STOCK_SAMPLES)
    fast = statistics.median(mmists_seconds)
    slow = statistics.median(stock_seconds)
    print(f"mmists {fast:.3f} s a sample, stock {slow:.2f} s: {slow / fast:.1f} times as fast")


if __name__ == "__main__":
    runner.run_command(main)
