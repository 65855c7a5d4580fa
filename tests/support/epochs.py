"""An epoch's batches, as training would get them."""

import jax

from mmists_jax.runtime.devices import Devices
from mmists_jax.training.dispatch import Dispatcher
from mmists_jax.training.epochs import EpochPlanner


def list_step_inputs(shifts, batcher, store, config, epoch, kind=Dispatcher, sampling=None):
    dispatcher = kind(batcher, store, Devices(jax.devices()), config.token_share, sampling)
    dispatcher.prepare_samples(shifts.samples)
    plans = EpochPlanner(shifts, batcher, store, config).plan_epoch(epoch)
    return [
        jax.tree.map(lambda array, index=index: array[index], inputs)
        for inputs, done in map(jax.device_get, dispatcher.iterate_stacks(plans))
        for index in range(len(done))
    ]
