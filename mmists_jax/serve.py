"""Answers HTTP requests, with a trained run or the pretrained prior.

--run may also be a directory of runs. The server follows the newest finished one.
"""

import threading

from mmists_jax.cli import options, runner


def main() -> None:
    """Runs `mmists serve`."""
    parser = options.Parser("mmists_jax.serve", __doc__)
    parser.add_trained_run(allow_pretrained=True, uses_mllm=False)
    parser.add_argument(
        "--backbone", metavar="DIR", help="a copy of the run's MLLM, if that has moved"
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument(
        "--allow-unauthenticated",
        action="store_true",
        help="listen on another host than loopback without a key in MMISTS_API_KEY",
    )
    arguments = parser.parse_args()
    task_options = options.get_data_options(arguments)
    if arguments.pretrained and "horizon" not in task_options:
        parser.error("--pretrained needs --horizon, such as 1d")
    if arguments.run and task_options:
        parser.error(f"--{next(iter(task_options)).replace('_', '-')} needs --pretrained")
    runner.prepare_jax()

    from mmists_jax.server import listening

    address = listening.resolve_host(arguments.host)
    api_key = listening.read_api_key(address, arguments.allow_unauthenticated)
    listener = listening.open_socket(address, arguments.port)

    from mmists_jax.forecaster import Forecaster
    from mmists_jax.server.app import create_app
    from mmists_jax.server.run_watcher import RunWatcher
    from mmists_jax.server.served_model import ServedModel

    if arguments.pretrained:
        pretrained = ServedModel.from_pretrained(Forecaster.load_pretrained(**task_options))
        app = create_app(lambda: pretrained, api_key)
    else:
        watcher = RunWatcher(arguments.run, arguments.backbone)
        threading.Thread(target=watcher.poll_forever, daemon=True).start()
        app = create_app(lambda: watcher.model, api_key)
    listening.run_server(app, listener)


if __name__ == "__main__":
    runner.run_command(main)
