"""Runs variants or a grid of settings over seeds, and writes their table and figure."""

from mmists_jax.cli import options, runner


def main() -> None:
    """Runs `mmists study`."""
    parser = options.Parser("mmists_jax.study", __doc__)
    output_options = parser.add_mutually_exclusive_group(required=True)
    output_options.add_argument(
        "--out",
        type=options.parse_path_argument,
        metavar="DIR",
        help="gets the runs, results.csv and results.png",
    )
    output_options.add_argument(
        "--redraw",
        type=options.parse_path_argument,
        nargs="+",
        metavar="TABLE",
        help="only draw these tables' figures",
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        default=["default"],
        metavar="CONFIG",
        help="such as: default no-mllm large+no-image; each is compared with the first",
    )
    parser.add_argument(
        "--grid", action="append", default=[], metavar="NAME=VALUES", help="model.width=16,32"
    )
    parser.add_argument(
        "--sources", nargs="+", default=[], metavar="CONFIG", help="data sets to repeat it on"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument(
        "--split", choices=["val", "test"], help="to score; default: val with --grid, or else test"
    )
    parser.add_source()
    arguments = parser.parse_args()
    runner.prepare_jax()

    from mmists_jax.cli.studies import results
    from mmists_jax.cli.studies.grid import expand_study_grid

    if arguments.redraw:
        for path in arguments.redraw:
            results.redraw_figure(path)
        return

    from mmists_jax.cli.studies.execution import run_study

    settings = options.get_source_settings(arguments)
    arms = expand_study_grid(
        arguments.config, settings, arguments.sources, arguments.variants, arguments.grid
    )
    table = run_study(arms, arguments.seeds, arguments.out, arguments.store, arguments.split)
    print(results.format_results(table))


if __name__ == "__main__":
    runner.run_command(main, resumable=True)
