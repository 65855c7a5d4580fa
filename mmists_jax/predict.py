"""Forecasts from new histories, with a trained run or the pretrained prior."""

from mmists_jax.cli import options, runner
from mmists_jax.runtime.paths import check_not_input


def main() -> None:
    """Runs `mmists predict`."""
    parser = options.Parser("mmists_jax.predict", __doc__)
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
        help="times, now, or a table of id and origin; default: just after each id's last row",
    )
    parser.add_argument(
        "--variables", nargs="+", action="extend", metavar="VARIABLE", help="default: all targets"
    )
    parser.add_output_table()
    parser.add_argument(
        "--plot",
        type=options.parse_path_argument,
        metavar="FILE",
        help="a figure of one id's forecasts",
    )
    parser.add_argument("--plot-id", metavar="ID", help="the id to draw; default: the first")
    arguments = parser.parse_args()
    data_options = options.get_data_options(arguments)
    if arguments.pretrained and "horizon" not in data_options:
        parser.error("--pretrained needs --horizon, such as 1d")
    runner.prepare_jax()

    from mmists_jax.forecaster import Forecaster
    from mmists_jax.io.tabular.origin_reader import is_origin_table
    from mmists_jax.io.tabular.writer import write_table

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
    forecasts = forecaster.predict(
        arguments.data,
        at=arguments.at,
        every=arguments.every,
        origin=origin,
        variables=arguments.variables,
        quantiles=arguments.quantiles,
        thresholds=arguments.thresholds,
        notes=arguments.notes_table,
        mllm=not arguments.no_mllm,
        plot=arguments.plot,
        plot_id=arguments.plot_id,
        **data_options,
    )
    write_table(forecasts, arguments.out)


if __name__ == "__main__":
    runner.run_command(main)
