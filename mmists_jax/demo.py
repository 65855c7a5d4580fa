"""Writes the demo's generated tables: vital signs, and notes that announce their changes."""

from mmists_jax.cli import options, runner


def main() -> None:
    """Runs `mmists demo`."""
    parser = options.Parser("mmists_jax.demo", __doc__)
    parser.add_argument("--out", type=options.parse_path_argument, required=True, metavar="DIR")
    parser.add_argument("--patients", type=int, default=150)
    arguments = parser.parse_args()

    from mmists_jax.io.demo_data import generate_vitals

    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, table in zip(("vitals", "notes"), generate_vitals(arguments.patients), strict=True):
        table.to_csv(arguments.out / f"generated_{name}.csv", index=False)


if __name__ == "__main__":
    runner.run_command(main)
