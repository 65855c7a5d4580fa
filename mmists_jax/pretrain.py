"""Pretrains the prior on generated series. The same command resumes an interrupted run."""

import shlex
import sys

from mmists_jax.cli import options, runner


def main() -> None:
    """Runs `mmists pretrain`."""
    parser = options.Parser("mmists_jax.pretrain", __doc__)
    parser.add_argument("--out", type=options.parse_path_argument, required=True, metavar="FILE")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--step-count", type=int, default=28_000, help="default: 28000")
    parser.add_argument("--batch-size", type=int, default=128, help="in series; default: 128")
    parser.add_argument("--width", type=int, default=96, help="a multiple of 32; default: 96")
    parser.add_argument("--layer-count", type=int, default=3, help="at least 2; default: 3")
    parser.add_argument("--learning-rate", type=float, default=2e-3, help="default: 0.002")
    parser.add_argument(
        "--init-from", type=options.parse_path_argument, metavar="FILE", help="weights to continue"
    )
    parser.add_argument("--commit", default="", help="the source's revision, for the metadata")
    arguments = vars(parser.parse_args())
    path = arguments.pop("out")
    commit = arguments.pop("commit")
    minimums = {"seed": 0, "step_count": 1, "batch_size": 1, "width": 32, "layer_count": 2}
    for name, minimum in minimums.items():
        if arguments[name] < minimum:
            parser.error(f"--{name.replace('_', '-')} must be at least {minimum}")
    if arguments["width"] % 32:
        parser.error("--width must be a multiple of 32")
    if not 0 < arguments["learning_rate"] <= 1:
        parser.error("--learning-rate must be above 0, and at most 1")
    runner.prepare_jax()

    from mmists_jax.models.priors.pretraining.loop import PretrainingConfig, pretrain_prior

    command = shlex.join(["python", "-m", "mmists_jax.pretrain", *sys.argv[1:]])
    pretrain_prior(PretrainingConfig(**arguments), path, {"command": command, "commit": commit})


if __name__ == "__main__":
    runner.run_command(main, resumable=True)
