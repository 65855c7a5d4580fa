"""What the commands that apply a model to a table share. Imports stay light."""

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
    add_query_options(parser, "from the origin to the horizon")
    add_origin_option(parser)
    add_variables_option(parser)


def add_query_options(parser: options.Parser, grid_range: str) -> None:
    """Adds `--at` and `--every`, whose steps cover `grid_range`."""
    query_options = parser.add_mutually_exclusive_group(required=True)
    query_options.add_argument(
        "--at", metavar="QUERIES", help="a table of id, time and, if needed, variable"
    )
    query_options.add_argument(
        "--every", metavar="LENGTH", help=f"a step {grid_range}, such as 1h, or B for business days"
    )


def add_origin_option(parser: options.Parser) -> None:
    """Adds `--origin`."""
    parser.add_argument(
        "--origin",
        metavar="TIME",
        nargs="+",
        help="times, now, or a table of id and origin; default: just after each id's last row",
    )


def add_variables_option(parser: options.Parser) -> None:
    """Adds `--variables`."""
    parser.add_argument(
        "--variables", nargs="+", action="extend", metavar="VARIABLE", help="default: all targets"
    )


def add_plot_option(parser: options.Parser, description: str) -> None:
    """Adds `--plot`."""
    parser.add_argument(
        "--plot", type=options.parse_path_argument, metavar="FILE", help=description
    )


def load_request(
    parser: options.Parser, arguments: argparse.Namespace, needs_horizon: bool = True
) -> tuple["Forecaster", dict[str, Any]]:
    """Returns the model, and its method's keywords for the table and the options of this module.

    `--out` must be a type that can be written, and not one of the inputs.
    """
    data_options = options.get_data_options(arguments)
    if arguments.pretrained and needs_horizon and "horizon" not in data_options:
        parser.error("--pretrained needs --horizon, such as 1d")
    runner.prepare_jax()

    from mmists_jax.forecaster import Forecaster
    from mmists_jax.io.tabular.origin_reader import is_origin_table
    from mmists_jax.io.tabular.writer import check_output_type

    check_output_type(arguments.out)
    given = vars(arguments)
    names = "at", "every", "origin", "variables", "plot"
    request = {name: given[name] for name in names if name in given}
    if "notes_table" in given:
        request |= {"notes": arguments.notes_table, "mllm": not arguments.no_mllm}
    if len(request.get("origin") or ()) == 1:
        (request["origin"],) = request["origin"]
    if arguments.pretrained:
        forecaster = Forecaster.load_pretrained(**data_options)
    else:
        forecaster = Forecaster.load(arguments.run, backbone=given.get("backbone"))
    request |= data_options | {"table": arguments.data}
    tables = [request.get(name) for name in ("table", "at", "notes", "static_table")]
    tables += filter(is_origin_table, [request.get("origin")])
    check_not_input(arguments.out, *tables, *forecaster.config.data.list_paths())
    return forecaster, request
