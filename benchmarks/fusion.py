"""Whether alignment attention is selective, and whether sparse variables lean on the MLLM.

    python benchmarks/fusion.py RUN... --out docs/results/fusion

It reads each run's validation split. The first run is drawn, into OUT-attention.png and
OUT-gate.png.
"""

import argparse
from pathlib import Path

import numpy as np

from mmists_jax import Forecaster, InputError
from mmists_jax.cli import runner
from mmists_jax.reporting import figures, fusion
from mmists_jax.reporting.style import save_figure

SPARSE = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", required=True)
    arguments = parser.parse_args()
    for run in arguments.runs:
        scored = Forecaster.load(run).load_evaluation_data(split="val")
        trained_run = scored.run.get_trained_run()
        store = scored.stores.token_store
        if trained_run is None or store is None:
            raise InputError(f"{run} was not trained with the fusion")
        attention, missing_rate, gate = fusion.inspect_fusion(trained_run, scored.samples, store)
        variables = trained_run.task.variables
        sparse = missing_rate > SPARSE
        print(
            f"{run.name}: a variable's strongest attention is {attention.max(axis=2).mean():.1%}, "
            f"where even is {1 / len(variables):.1%}. The MLLM's weight is "
            f"{gate[~sparse].mean():.3f} up to a missing rate of {SPARSE}, and "
            f"{gate[sparse].mean() if sparse.any() else np.nan:.3f} above it."
        )
        if run == arguments.runs[0]:
            pictures = {
                "attention": figures.draw_attention_map(attention.mean(axis=0), variables),
                "gate": figures.draw_gate_weights(missing_rate.ravel(), gate.ravel()),
            }
            for name, figure in pictures.items():
                save_figure(figure, Path(f"{arguments.out}-{name}.png"))


if __name__ == "__main__":
    runner.prepare_jax()
    runner.run_command(main)
