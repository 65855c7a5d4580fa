"""Fills gaps in a table's series, from the observations on both sides."""

from mmists_jax.cli import forecast_requests, options, runner


def main() -> None:
    """Runs `mmists impute`."""
    parser = options.Parser("mmists_jax.impute", __doc__)
    parser.add_trained_run(allow_pretrained=True, uses_mllm=False)
    parser.add_table("the observations", required=True)
    forecast_requests.add_query_options(parser, "from each id's first observation to its last")
    forecast_requests.add_variables_option(parser)
    parser.add_output_table()
    arguments = parser.parse_args()
    forecaster, request = forecast_requests.load_request(parser, arguments, needs_horizon=False)

    from mmists_jax.io.tabular.writer import write_table

    estimates = forecaster.impute(
        quantiles=arguments.quantiles, thresholds=arguments.thresholds, **request
    )
    write_table(estimates, arguments.out, "estimate")


if __name__ == "__main__":
    runner.run_command(main)
