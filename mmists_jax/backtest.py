"""Trains a model for each fold of a table, and scores it on what it has not seen."""

from mmists_jax.cli import options, runner
from mmists_jax.runtime.paths import check_not_input


def main() -> None:
    """Runs `mmists backtest`."""
    parser = options.Parser("mmists_jax.backtest", __doc__)
    parser.add_argument(
        "--fold-count", type=int, default=3, help="periods, or groups of ids; default: 3"
    )
    parser.add_output_table()
    parser.add_training()
    parser.add_argument(
        "--run", metavar="DIR", help="holds the folds, to resume from; default: the user's cache"
    )
    parser.add_source()
    arguments = parser.parse_args()
    runner.prepare_jax()

    from mmists_jax.forecaster import Forecaster
    from mmists_jax.io.tabular.writer import check_output_type, write_table
    from mmists_jax.reporting.tables import format_fold_scores

    forecaster = Forecaster(
        config=arguments.config,
        settings=options.get_source_settings(arguments),
        mllm=not arguments.no_mllm,
        store=arguments.store,
    )
    check_output_type(arguments.out)
    check_not_input(arguments.out, *forecaster.config.data.list_paths())
    keywords = ("fold_count", "quantiles", "thresholds", "refit", "run")
    forecasts = forecaster.run_backtest(**{name: getattr(arguments, name) for name in keywords})
    print(format_fold_scores(forecasts.attrs["scores"]))
    write_table(forecasts, arguments.out)


if __name__ == "__main__":
    runner.run_command(main, resumable=True)
