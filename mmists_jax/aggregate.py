"""Forecasts each series' total, mean, peak or minimum over the horizon."""

from mmists_jax.cli import forecast_requests, options, runner


def main() -> None:
    """Runs `mmists aggregate`."""
    parser = options.Parser("mmists_jax.aggregate", __doc__)
    forecast_requests.add_request_options(parser)
    parser.add_argument("--statistic", default="sum", help="sum, mean, max or min; default: sum")
    parser.add_output_table()
    arguments = parser.parse_args()
    forecaster, request = forecast_requests.load_request(parser, arguments)

    from mmists_jax.io.tabular.writer import write_table

    aggregates = forecaster.predict_aggregate(
        statistic=arguments.statistic,
        quantiles=arguments.quantiles,
        thresholds=arguments.thresholds,
        **request,
    )
    write_table(aggregates, arguments.out)


if __name__ == "__main__":
    runner.run_command(main)
