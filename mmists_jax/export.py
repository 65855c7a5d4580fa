"""Writes a source's histories, queries and targets by split, for other methods to forecast."""

from mmists_jax.cli import options, runner
from mmists_jax.cli.options import parse_path_argument


def main() -> None:
    """Runs `mmists export`."""
    parser = options.Parser("mmists_jax.export", __doc__)
    parser.add_argument(
        "--out", type=parse_path_argument, required=True, metavar="DIR", help="a new directory"
    )
    parser.add_argument("--format", default="csv", choices=["csv", "parquet"], help="default: csv")
    parser.add_source()
    arguments = parser.parse_args()

    from mmists_jax.config import load_config
    from mmists_jax.io.window_export import export_dataset
    from mmists_jax.preprocessing.dataset_builder import load_dataset

    config = load_config(arguments.config, options.get_source_settings(arguments))
    export_dataset(load_dataset(config.data), arguments.out, arguments.format)


if __name__ == "__main__":
    runner.run_command(main)
