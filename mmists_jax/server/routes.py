"""The routes, each of which is a method of `Forecaster`, and answering one request."""

import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmists_jax.data import limits
from mmists_jax.forecaster import Forecaster
from mmists_jax.server import schemas
from mmists_jax.server.messages import capture_warnings


class Route(NamedTuple):
    """`POST /{method}` takes a `request_type`, and returns its rows under `result_key`."""

    method: str
    request_type: type[schemas.TableRequest]
    result_key: str

    def compute_response(
        self, forecaster: Forecaster, name: str, request: schemas.TableRequest
    ) -> str:
        """Returns the response's JSON. `name` is the model's."""
        lowered = limits.Limits(request.max_query_count, event_sum_count=schemas.MAX_CELL_COUNT)
        with capture_warnings() as warnings, limits.apply_limits(lowered):
            table = getattr(forecaster, self.method)(request.rows, **request.get_keywords())
        cells = table.astype(object).where(~table.isin([np.inf, -np.inf]) & table.notna(), None)
        body = {self.result_key: cells.to_dict("records"), "warnings": warnings, "model": name}
        return json.dumps(body, default=pd.Timestamp.isoformat, separators=(",", ":"))

    def select_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns those of `fields` that this route takes."""
        return {name: fields[name] for name in fields if name in self.request_type.model_fields}


PREDICT = Route("predict", schemas.PredictRequest, "forecasts")
ROUTES = (
    PREDICT,
    Route("predict_aggregate", schemas.AggregateRequest, "forecasts"),
    Route("sample_paths", schemas.PathRequest, "paths"),
    Route("impute", schemas.ImputeRequest, "forecasts"),
    Route("detect_anomalies", schemas.AnomalyRequest, "readings"),
)
