"""Trains on a benchmark or a table. The same command resumes a run that was stopped."""

import sys

from mmists_jax.cli import options, runner
from mmists_jax.migration import get_migrated_settings
from mmists_jax.runtime.paths import parse_path


def add_train_options(parser: options.Parser) -> None:
    """Adds the options that `train` has and `extract` lacks."""
    parser.add_argument(
        "--run", required=True, metavar="DIR", help="the directory to write the run to"
    )
    parser.add_training()
    parser.add_argument(
        "--init-from", metavar="RUN", help="continue briefly from that run's weights and settings"
    )
    parser.add_argument(
        "--distributed", action="store_true", help="join the other hosts that run this command"
    )


def main() -> None:
    """Runs `mmists train`."""
    parser = options.Parser("mmists_jax.train", __doc__)
    add_train_options(parser)
    parser.add_source()
    arguments = parser.parse_args()
    runner.prepare_jax()

    from mmists_jax.embeddings.store import UnusableStoreError
    from mmists_jax.forecaster import Forecaster

    if arguments.distributed:
        from mmists_jax.runtime.devices import join_hosts

        join_hosts()
    settings = options.get_source_settings(arguments)
    if arguments.init_from:
        from mmists_jax.config import read_settings
        from mmists_jax.runs.table_settings import inherit_config

        backbone = settings.pop("embed.backbone", None)
        forecaster = Forecaster.load(arguments.init_from, store=arguments.store, backbone=backbone)
        settings = read_settings(arguments.config) | settings
        settings |= {"model.mllm": False} if arguments.no_mllm else {}
        inherited = inherit_config(forecaster.config, settings.get("data.path"))
        forecaster.config = inherited.apply_settings(settings)
        forecaster.fit(run=arguments.run, refit=arguments.refit, warm_start=True)
        return
    forecaster = Forecaster(
        config=arguments.config,
        settings=settings,
        mllm=not arguments.no_mllm,
        store=arguments.store,
    )
    try:
        forecaster.fit(run=arguments.run, refit=arguments.refit, extract=False)
    except UnusableStoreError as problem:
        train_parser = options.Parser("mmists_jax.train", None)
        add_train_options(train_parser)
        hint = " (train needs the same options as extract, which needs mmists[embed], or --no-mllm)"
        source = train_parser.parse_known_args(sys.argv[1:])[1]
        if get_migrated_settings(parse_path(arguments.run)):  # its format has other defaults
            source = ["--config", str(parse_path(arguments.run) / "config.yaml"), *source]
        raise problem.add_extract_command(source, hint) from None


if __name__ == "__main__":
    runner.run_command(main, resumable=True)
