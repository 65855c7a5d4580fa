"""Stores the frozen MLLM's hidden states for every note of a source, or else for every window."""

from mmists_jax.cli import options, runner


def main() -> None:
    """Runs `mmists extract`."""
    parser = options.Parser("embed.extract", __doc__)
    parser.add_argument(
        "--alone", action="store_true", help="extract every shard, even in a Slurm array task"
    )
    parser.add_source()
    arguments = parser.parse_args()

    from embed.workers import Worker, watch_parent_process

    worker = Worker() if arguments.alone else Worker.from_environment()
    watch_parent_process()

    from embed.extraction import extract_tokens
    from mmists_jax.config import load_config
    from mmists_jax.embeddings.spec import build_spec, locate_store
    from mmists_jax.preprocessing.dataset_builder import load_dataset
    from mmists_jax.runtime.filesystem import check_cache_directory

    if arguments.store is None:
        check_cache_directory("stores", "pass --store")  # a temporary store would be lost at exit
    config = load_config(arguments.config, options.get_source_settings(arguments))
    dataset = load_dataset(config.data)
    spec = build_spec(config, dataset.task, len(dataset.samples.table.notes) > 0)
    inputs, directory = locate_store(spec, dataset.samples, arguments.store)
    extract_tokens(spec, inputs, directory, worker=worker)


if __name__ == "__main__":
    runner.run_command(main, resumable=True)
