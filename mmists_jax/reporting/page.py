"""The report: one HTML page with no external resources or scripts."""

import base64
import html
import io
from collections.abc import Iterator

import matplotlib.image
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.naive import compute_naive_forecasts
from mmists_jax.data.origins import encode_origins
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Observations, get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.embeddings.readers import NoteReader
from mmists_jax.embeddings.spec import EmbeddingSpec
from mmists_jax.embeddings.store import TokenStore
from mmists_jax.errors import InputError
from mmists_jax.evaluation.diagnostics import list_score_warnings
from mmists_jax.evaluation.metrics import find_scored_queries, to_score_units
from mmists_jax.evaluation.monitoring.groups import Grouping
from mmists_jax.inference.pipeline import Pipeline
from mmists_jax.reporting import figures, fusion, style, tables
from mmists_jax.reporting.forecast_figure import draw_forecasts
from mmists_jax.reporting.group_scores import build_group_table, describe_groups
from mmists_jax.reporting.note_effects import list_largest_note_effects
from mmists_jax.runs.held_out import ScoredData
from mmists_jax.runs.monitoring import monitor_groups
from mmists_jax.runs.run import TrainedRun
from mmists_jax.runs.scoring import (
    compute_selection_importance,
    forecast_scored_data,
    score_forecasts,
)

EXAMPLE_COUNT = 3
CURVE_POINT_COUNT = 40

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>mmists report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% } img.pixels { width: 320px; image-rendering: pixelated }
pre { white-space: pre-wrap; background: #f4f4f4; padding: 1rem }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #ddd }
tbody th, .notes td, .notes th { text-align: left; vertical-align: top }
</style>
<h1>mmists report</h1>"""


def render_page(scored: ScoredData, grouping: Grouping | None = None) -> str:
    """Returns the whole HTML document. With `grouping`, it has a section on those groups."""
    scored, forecasts = forecast_scored_data(scored)
    run = scored.run
    samples = scored.samples
    pipeline = scored.build_pipeline()
    result = score_forecasts(scored, forecasts)
    last_value = compute_naive_forecasts(samples)[:, 0]
    worst = _select_worst(forecasts, run.task)
    examples = _select_examples(samples)
    mllm_effect = [tables.format_mllm_effect(result)] if result["mllm"] else []
    warnings = list_score_warnings(result, scored.split)
    lead_time_errors = figures.draw_lead_time_errors(forecasts, last_value, run.task)
    epochs = run.snapshot.parse_metrics()
    parts = [
        _HEAD,
        f"<p>{html.escape(run.config.data.description)}</p>",
        f"<h2>Scores</h2><p>{html.escape(tables.format_summary_line(result))}</p>",
        tables.build_overall_table(result).to_html(border=0),
        *(f"<p>{html.escape(text)}</p>" for text in (tables.SKILL_LEGEND, *mllm_effect)),
        *(f"<p><strong>{html.escape(text)}</strong></p>" for text in warnings),
        *(_render_groups(scored, forecasts, grouping) if grouping else ()),
        "<h2>Forecasts</h2><p>Windows spread evenly through the split, not chosen by their "
        "errors.</p>",
        *(_render_forecast(pipeline, examples[i : i + 1]) for i in range(len(examples))),
        "<h2>The worst windows</h2><p>Those that add the most to the MSE, each with the variable "
        "that adds the most.</p>",
        *(_render_forecast(pipeline, samples[i : i + 1], [name]) for i, name in worst),
        "<h2>Errors by lead time</h2>",
        _render_figure(lead_time_errors, "errors by lead time"),
        "<h2>Calibration</h2><p>Calibrated quantiles lie on the diagonal.</p>",
        _render_figure(figures.draw_calibration(forecasts), "calibration"),
        *_render_importance(scored),
        "<h2>Learning curve</h2>",
        _render_figure(figures.draw_learning_curve(epochs), "learning curve")
        if epochs
        else "<p>This is the pretrained prior, with no training.</p>",
        "<h2>Errors by variable</h2>",
        _render_figure(figures.draw_variable_errors(result), "errors by variable"),
        tables.build_variable_table(result).to_html(border=0),
        *_render_mllm(scored, forecasts, examples),
    ]
    return "\n".join(parts)


def _render_groups(scored: ScoredData, forecasts: Forecasts, grouping: Grouping) -> Iterator[str]:
    groups = monitor_groups(scored, forecasts, grouping)
    yield f"<h2>Monitoring</h2><p>{html.escape(describe_groups(groups))}</p>"
    yield build_group_table(groups).to_html(border=0)


def _render_mllm(scored: ScoredData, forecasts: Forecasts, examples: WindowSet) -> Iterator[str]:
    run = scored.run.get_trained_run()
    stores = scored.stores
    if run and stores.notes:
        yield from _render_note_effects(run, scored.samples, stores.notes, forecasts)
    elif run and stores.tokens:
        yield from _render_mllm_input(run, examples)
        if run.config.model.alignment:
            yield from _render_fusion(run, scored.samples, stores.tokens.store)
    else:
        yield "<h2>The MLLM</h2><p>These forecasts were made without it.</p>"


def _select_examples(samples: WindowSet) -> WindowSet:
    history = samples.count_rows("history") * (samples.count_rows("queries") > 0)
    candidates = np.flatnonzero(history >= np.median(history))
    return samples[
        np.unique(candidates[np.linspace(0, len(candidates) - 1, EXAMPLE_COUNT).astype(int)])
    ]


def _select_worst(forecasts: Forecasts, task: Task) -> list[tuple[int, str]]:
    queries = forecasts.queries
    squared = to_score_units(forecasts.point - queries.value, queries, task) ** 2
    terms = pd.Series(squared / np.bincount(queries.variable)[queries.variable])
    terms *= find_scored_queries(queries, task)
    cells = terms.groupby([queries.sample, queries.variable]).sum()
    windows = cells.groupby(level=0).sum().nlargest(EXAMPLE_COUNT).index
    return [(int(index), task.variables[cells[index].idxmax()]) for index in windows]


def _render_importance(scored: ScoredData) -> Iterator[str]:
    yield "<h2>Feature importance</h2>"
    try:
        importance = compute_selection_importance(scored)
    except InputError as error:  # too few windows, or no backbone to read the exchanged notes
        yield f"<p>Not measured: {html.escape(str(error))}.</p>"
        return
    yield f"<p>{html.escape(tables.IMPORTANCE_LEGEND)}</p>"
    yield _render_figure(figures.draw_importance(importance), "feature importance")


def _render_forecast(
    pipeline: Pipeline, sample: WindowSet, variables: list[str] | None = None
) -> str:
    task = pipeline.task
    windows = sample.windows.copy()
    targets = get_variable_indices(task.targets, task.variables)
    lead, variable = np.meshgrid(np.linspace(0, task.horizon, CURVE_POINT_COUNT), targets)
    windows["queries"] = 0, lead.size
    record = windows["record"].repeat(lead.size)
    time = windows["origin"] + lead.ravel()
    grid = Observations(record, time, variable.ravel(), np.full(lead.size, np.nan))
    curves = pipeline.compute_forecasts(WindowSet(sample.table, grid, windows))
    origin = encode_origins(sample, task)[0]
    rows = pd.DataFrame(curves.to_columns()).assign(
        time=time, variable=grid.variable, origin=origin
    )
    figure = draw_forecasts(rows, sample.table, task, int(record[0]), variables)
    return _render_figure(figure, "forecasts")


def _render_note_effects(
    run: TrainedRun, samples: WindowSet, reader: NoteReader, forecasts: Forecasts
) -> Iterator[str]:
    yield "<h2>The notes that moved forecasts the most</h2>"
    if (effects := list_largest_note_effects(run, samples, reader, forecasts)).empty:
        yield "<p>None: these windows have no notes, or the notes gained nothing in training.</p>"
        return
    yield "<p>Each note is shown with the forecast that it changed the most. The change is that"
    yield "note's part of the forecast, in the variable's units, and does not show a cause.</p>"
    yield effects.to_html(border=0, index=False, classes="notes")


def _render_mllm_input(run: TrainedRun, examples: WindowSet) -> Iterator[str]:
    config = run.config.embed
    spec = EmbeddingSpec(config, run.config.data.description, run.task)
    sample_input = spec.build_sample_input(examples, 0)
    pieces = [
        spec.fixed_text,
        "[the image]" if config.image else "",
        run.extractor.decode_notes(sample_input.notes) if sample_input.notes else "",
        "".join(sample_input.statistics),
    ]
    prompt = "\n".join(piece.strip() for piece in pieces if piece)
    yield "<h2>What the MLLM saw</h2><p>Its input for the first window above.</p>"
    if "statistics" in config.prompt:
        yield f"<p>Variables with a missing rate above {config.tau} (embed.tau)"
        yield "have no statistics in the prompt.</p>"
    if sample_input.pixels is not None:
        png = io.BytesIO()
        matplotlib.image.imsave(png, np.ascontiguousarray(sample_input.pixels), format="png")
        yield _render_image(png, "the image given to the MLLM", "pixels")
    yield f"<pre>{html.escape(prompt)}</pre>"


def _render_fusion(run: TrainedRun, samples: WindowSet, store: TokenStore) -> Iterator[str]:
    attention, missing_rate, gate = fusion.inspect_fusion(run, samples, store)
    yield "<h2>Alignment attention</h2>"
    attention_map = figures.draw_attention_map(attention.mean(axis=0), run.task.variables)
    yield _render_figure(attention_map, "alignment attention")
    yield "<h2>Gate weight against missing rate</h2>"
    yield "<p>A point for each variable of each window.</p>"
    gate_weights = figures.draw_gate_weights(missing_rate.ravel(), gate.ravel())
    yield _render_figure(gate_weights, "gate weight against missing rate")


def _render_figure(figure: Figure, description: str) -> str:
    png = io.BytesIO()
    style.save_figure(figure, png)
    return _render_image(png, description, "figure")


def _render_image(png: io.BytesIO, description: str, kind: str) -> str:
    data = base64.b64encode(png.getvalue()).decode()
    return f'<p><img class="{kind}" alt="{description}" src="data:image/png;base64,{data}"></p>'
