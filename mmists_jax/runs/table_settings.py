"""The settings with which a run reads another table than the one that it was trained on."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from mmists_jax.config import Config, DataConfig, resolve_path, to_data_settings
from mmists_jax.errors import InputError
from mmists_jax.io.tabular.files import Sources, is_on_disk

log = logging.getLogger("mmists")

FIXED_BY_TRAINING = (
    "history",
    "context",
    "horizon",
    "stride",
    "time_unit",
    "periods",
    "targets",
    "known_future",
    "static",
    "categorical",
    "events",
    "event_interval",
    "description",
    "split_by",
    "cutoffs",
)


def inherit_config(config: Config, table: Sources | None) -> Config:
    """Returns a run's config, without the settings that belong to other files than `table`."""
    if table is None or (is_on_disk(table) and resolve_path(table) == config.data.path):
        return config
    return dataclasses.replace(config, data=config.data.drop_file_settings())


def resolve_data_config(
    config: Config, table: Sources | None, options: Mapping[str, Any]
) -> DataConfig:
    """Returns a run's data settings for `table`, with `options`, which must not change its task."""
    if not config.data.benchmark:
        config = inherit_config(config, table)
    data = config.apply_settings(to_data_settings(options)).data if options else config.data
    if "ignore" in options:  # in addition to the run's
        data = dataclasses.replace(data, ignore=(*config.data.ignore, *data.ignore))
    for name in FIXED_BY_TRAINING:
        if getattr(data, name) != (trained := getattr(config.data, name)):
            raise InputError(
                f"training fixed {name} as {trained!r}; leave it out, or fit another model"
            )
    return data


def check_note_use(was_trained_with_notes: bool, has_notes: bool, mllm: bool) -> bool:
    """Returns whether notes are used, and warns if that disagrees with `has_notes`."""
    uses_notes = mllm and was_trained_with_notes
    if has_notes and not uses_notes:
        reason = "the run was trained without notes" if mllm else "only the MLLM reads them"
        log.warning(f"The notes are not used, as {reason}.")
    if uses_notes and not has_notes:
        log.warning("The run was trained with notes, and none were given with --notes.")
    return uses_notes
