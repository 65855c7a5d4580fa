"""Gives each reading of a table a p-value, and flags those that do not fit their series."""

from mmists_jax.cli import forecast_requests, options, runner


def main() -> None:
    """Runs `mmists anomalies`."""
    parser = options.Parser("mmists_jax.anomalies", __doc__)
    parser.add_trained_run(allow_pretrained=True, uses_mllm=False)
    parser.add_table("the observations", required=True)
    parser.add_argument(
        "--causal", action="store_true", help="judge each reading by earlier rows alone"
    )
    parser.add_argument(
        "--significance",
        type=float,
        default=0.01,
        metavar="LEVEL",
        help="a lower p-value is an anomaly; default: %(default)s",
    )
    forecast_requests.add_variables_option(parser)
    parser.add_output_file()
    forecast_requests.add_plot_option(parser, "a figure of the series with the most anomalies")
    arguments = parser.parse_args()
    forecaster, request = forecast_requests.load_request(parser, arguments, arguments.causal)

    from mmists_jax.io.tabular.writer import write_table

    readings = forecaster.detect_anomalies(
        causal=arguments.causal, significance=arguments.significance, **request
    )
    write_table(readings, arguments.out, "reading")


if __name__ == "__main__":
    runner.run_command(main)
