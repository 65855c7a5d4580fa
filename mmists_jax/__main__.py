"""Forecasts for irregularly sampled time series. Each command has its own --help."""

import argparse
import runpy
import sys

COMMANDS = {
    "extract": "store the MLLM's hidden states for a table",
    "train": "train a model, refit it, or update it",
    "evaluate": "score a run beside simple baselines",
    "predict": "forecast, with a run or with the pretrained prior",
    "paths": "draw joint futures of each series",
    "aggregate": "forecast a total, a peak or an any-time risk over the horizon",
    "impute": "fill gaps in a table's series",
    "anomalies": "flag the readings that do not fit their series",
    "embeddings": "write features of each id's history, for other models",
    "backtest": "train and score over several periods or folds of ids",
    "report": "write an HTML page on a run",
    "serve": "answer HTTP requests for forecasts",
    "export": "write a table's windows for other methods",
    "study": "compare variants or a grid of settings",
    "pretrain": "make the prior's weights",
    "demo": "write generated tables to try these on",
}
# The commands whose module is not `mmists_jax.COMMAND`.
MODULES = {"extract": "embed.extract", "embeddings": "mmists_jax.compute_embeddings"}


def main() -> None:
    """Runs the command that the first argument names."""
    parser = argparse.ArgumentParser("mmists", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, description in COMMANDS.items():
        commands.add_parser(name, help=description)
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    runpy.run_module(MODULES.get(command, f"mmists_jax.{command}"), run_name="__main__")


if __name__ == "__main__":
    main()
