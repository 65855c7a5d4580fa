"""What the commands that forecast from a table of histories share. Imports stay light."""

import argparse
from typing import TYPE_CHECKING, Any

from mmists_jax.cli import options, runner
from mmists_jax.runtime.paths import check_not_input

if TYPE_CHECKING:
    from mmists_jax.forecaster import Forecaster


def add_request_options(parser: options.Parser) -> None:
    """Adds the model, the histories, and the times and origins to forecast."""
    parser.add_trained_run(allow_pretrained=True)
    parser.add_table("the histories", required=True)
    query_options = parser.add_mutually_exclusive_group(required=True)
    query_options.add_argument(
        "--at", metavar="QUERIES", help="a table of id, time and, if needed, variable"
    )
    query_options.add_argument(
        "--every",
        metavar="LENGTH",
        help="a step from the origin to the horizon, such as 1h, or B for business days",
    )
    parser.add_argument(
        "--origin",
        metavar="TIME",
        nargs="+",
        help="times, or a table of id and origin; default: just after each id's last observation",
    )


def load_request(
    parser: options.Parser, arguments: argparse.Namespace
) -> tuple["Forecaster", dict[str, Any]]:
    """Returns the model, and the keywords of its method. `--out` must not be one of the inputs."""
    data_options = options.get_data_options(arguments)
    if arguments.pretrained and "horizon" not in data_options:
        parser.error("--pretrained needs --horizon, such as 1d")
    runner.prepare_jax()

    from mmists_jax.forecaster import Forecaster
    from mmists_jax.io.tabular.origin_reader import is_origin_table

    if arguments.pretrained:
        forecaster = Forecaster.load_pretrained(**data_options)
    else:
        forecaster = Forecaster.load(arguments.run, backbone=arguments.backbone)
    tables = arguments.data, arguments.at, arguments.notes_table, data_options.get("static_table")
    origin = arguments.origin
    if origin is not None and len(origin) == 1:
        (origin,) = origin
    origin_table = origin if is_origin_table(origin) else None
    check_not_input(arguments.out, *tables, origin_table, *forecaster.config.data.list_paths())
    return forecaster, data_options | {
        "table": arguments.data,
        "at": arguments.at,
        "every": arguments.every,
        "origin": origin,
        "notes": arguments.notes_table,
        "mllm": not arguments.no_mllm,
    }
