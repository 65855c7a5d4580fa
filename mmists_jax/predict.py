"""Forecasts from new histories, with a trained run or the pretrained prior."""

from mmists_jax.cli import forecast_requests, options, runner


def main() -> None:
    """Runs `mmists predict`."""
    parser = options.Parser("mmists_jax.predict", __doc__)
    forecast_requests.add_request_options(parser)
    parser.add_output_table()
    forecast_requests.add_plot_option(parser, "a figure of one id's forecasts")
    parser.add_argument("--plot-id", metavar="ID", help="the id to draw; default: the first")
    arguments = parser.parse_args()
    forecaster, request = forecast_requests.load_request(parser, arguments)

    from mmists_jax.io.tabular.writer import write_table

    forecasts = forecaster.predict(
        quantiles=arguments.quantiles,
        thresholds=arguments.thresholds,
        plot_id=arguments.plot_id,
        **request,
    )
    write_table(forecasts, arguments.out)


if __name__ == "__main__":
    runner.run_command(main)
