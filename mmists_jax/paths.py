"""Draws joint futures of each series, with a trained run or the pretrained prior."""

from mmists_jax.cli import forecast_requests, options, runner


def main() -> None:
    """Runs `mmists paths`."""
    parser = options.Parser("mmists_jax.paths", __doc__)
    forecast_requests.add_request_options(parser)
    parser.add_output_file()
    parser.add_argument(
        "--path-count", type=int, default=500, metavar="COUNT", help="of each series; default: 500"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    arguments = parser.parse_args()
    forecaster, request = forecast_requests.load_request(parser, arguments)

    from mmists_jax.io.tabular.writer import write_table

    paths = forecaster.sample_paths(path_count=arguments.path_count, seed=arguments.seed, **request)
    write_table(paths, arguments.out, "path value")


if __name__ == "__main__":
    runner.run_command(main)
