"""A loaded network uses JAX's default device."""

import os
import subprocess
import sys
from pathlib import Path

STORED_RUN = Path(__file__).parents[1] / "format_2" / "refitted" / "run"
# Prints the device that holds the weights of a run loaded inside the block, and of one after it.
SCRIPT = """
import sys
import jax
from mmists_jax import Forecaster

def print_device():
    devices = Forecaster.load(sys.argv[1]).model.get_trained_run().builder.network.devices
    print(*(device.id for device in devices.replicated.device_set))

with jax.default_device(jax.devices()[1]):
    print_device()
print_device()
"""


def test_loaded_network_uses_default_device():
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    command = [sys.executable, "-c", SCRIPT, STORED_RUN]
    assert subprocess.check_output(command, env=environment, text=True).split() == ["1", "0"]
