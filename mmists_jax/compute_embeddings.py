"""Writes a vector of features for each id and origin, for other models to use."""

from mmists_jax.cli import forecast_requests, options, runner


def main() -> None:
    """Runs `mmists embeddings`."""
    parser = options.Parser("mmists_jax.compute_embeddings", __doc__, command="embeddings")
    parser.add_trained_run(allow_pretrained=True)
    parser.add_table("the histories", required=True)
    forecast_requests.add_origin_option(parser)
    parser.add_output_file()
    arguments = parser.parse_args()
    forecaster, request = forecast_requests.load_request(parser, arguments)

    from mmists_jax.io.tabular.writer import write_table

    write_table(forecaster.compute_embeddings(**request), arguments.out, "embedding")


if __name__ == "__main__":
    runner.run_command(main)
