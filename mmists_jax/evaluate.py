"""Scores a run's best checkpoint, beside simple baselines."""

import json

from mmists_jax.cli import options, runner


def main() -> None:
    """Runs `mmists evaluate`."""
    parser = options.Parser("mmists_jax.evaluate", __doc__)
    parser.add_trained_run()
    parser.add_scored_data()
    parser.add_argument(
        "--forecasts", metavar="FILE", help="another method's forecasts of an export's queries"
    )
    parser.add_argument(
        "--save-forecasts",
        metavar="FILE",
        help="a .csv or .parquet file for the scored forecasts and their true values",
    )
    parser.add_thresholds("scores the probability of exceeding the value")
    parser.add_argument(
        "--aggregate",
        metavar="STATISTIC",
        help="also score each window's sum, mean, max or min, to which --threshold then applies",
    )
    parser.add_argument(
        "--importance", action="store_true", help="the rise in loss without each input"
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    arguments = parser.parse_args()
    runner.prepare_jax()

    from mmists_jax.forecaster import Forecaster
    from mmists_jax.reporting.tables import format_result

    forecaster = Forecaster.load(arguments.run, store=arguments.store, backbone=arguments.backbone)
    result = forecaster.evaluate(
        arguments.data,
        arguments.notes_table,
        split=arguments.split,
        by=arguments.by,
        period=arguments.period,
        mllm=not arguments.no_mllm,
        thresholds=arguments.thresholds,
        aggregate=arguments.aggregate,
        importance=arguments.importance,
        forecasts=arguments.forecasts,
        save_forecasts=arguments.save_forecasts,
        **options.get_data_options(arguments),
    )
    print(json.dumps(result) if arguments.json else format_result(result))


if __name__ == "__main__":
    runner.run_command(main)
