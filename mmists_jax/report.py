"""Writes one self-contained HTML page on a trained run."""

from mmists_jax.cli import options, runner
from mmists_jax.cli.options import parse_path_argument


def main() -> None:
    """Runs `mmists report`."""
    parser = options.Parser("mmists_jax.report", __doc__)
    parser.add_trained_run()
    parser.add_scored_data()
    parser.add_argument(
        "--out", type=parse_path_argument, required=True, metavar="FILE", help="the page to write"
    )
    arguments = parser.parse_args()
    runner.prepare_jax()

    from mmists_jax.forecaster import Forecaster

    forecaster = Forecaster.load(arguments.run, store=arguments.store, backbone=arguments.backbone)
    keywords = {"split": arguments.split, "mllm": not arguments.no_mllm}
    keywords |= {"by": arguments.by, "period": arguments.period}
    keywords |= options.get_data_options(arguments)
    forecaster.report(arguments.out, arguments.data, arguments.notes_table, **keywords)


if __name__ == "__main__":
    runner.run_command(main)
