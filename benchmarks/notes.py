"""What a table's notes gain, against controls and a TF-IDF baseline, over seeds.

    python benchmarks/notes.py [--data TABLE --notes NOTES --history 14d --horizon 3d] [--split val]

Without a source, it uses the demo's generated vital signs. All rows of a seed share one network,
which is that of --no-mllm. Each is shown as its MSE relative to that network's alone.

    notes            the default
    shuffled tokens  each window has the notes of another, with their ages
    shuffled texts   the notes keep their ids and times, and exchange their texts
    noise            random words, at the times of random observations
    TF-IDF           a ridge regression of the errors on the words of the latest notes
"""

import collections
import dataclasses
import itertools
import logging
import re
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from jaxtyping import Float

from mmists_jax import Forecaster, InputError
from mmists_jax.cli import options, runner
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Notes
from mmists_jax.embeddings.readers import ExtractedNotes, MllmReaders, NoteReader
from mmists_jax.evaluation import metrics
from mmists_jax.inference.notes.correction import NoteShift
from mmists_jax.inference.notes.correction_fit import fit_note_correction
from mmists_jax.io.demo_data import DESCRIPTION, generate_vitals

PATIENT_COUNT = 150
NOISE_NOTE_COUNT = 1000
NOISE_WORD_COUNT = 8
VOCABULARY_SIZE = 5000
# The baseline takes the best of these on validation, for each variable.
LATEST_NOTE_COUNTS = (1, 3, 7)
PENALTIES = np.append(np.geomspace(0.1, 1e4, 11), np.inf)

Splits = list[WindowSet]  # train, validation and the scored one


def list_words(text: str) -> list[str]:
    return re.findall(r"\w\w+", text.lower())


def compute_tfidf(texts: np.ndarray) -> scipy.sparse.csr_array:
    """Of words and pairs of words, with logarithmic counts and unit rows."""
    documents = [
        collections.Counter([*words, *itertools.pairwise(words)])
        for words in map(list_words, texts)
    ]
    frequencies = collections.Counter(term for document in documents for term in document)
    columns = {term: i for i, (term, _) in enumerate(frequencies.most_common(VOCABULARY_SIZE))}
    entries = [
        (row, columns[term], (1 + np.log(count)) * (1 + np.log(len(texts) / frequencies[term])))
        for row, document in enumerate(documents)
        for term, count in document.items()
        if term in columns
    ]
    row, column, value = map(np.array, zip(*entries, strict=True))
    value /= np.sqrt(np.bincount(row, value**2))[row]
    return scipy.sparse.csr_array((value, (row, column)), (len(texts), len(columns)))


def average_latest_notes(
    samples: WindowSet, tfidf: scipy.sparse.csr_array, count: int
) -> np.ndarray:
    start, stop = samples.windows["notes"].T
    rows = [
        tfidf[(stop - back).clip(min=0)].toarray() * (stop - back >= start)[:, None]
        for back in range(1, count + 1)
    ]
    return np.sum(rows, axis=0) / (stop - start).clip(1, count)[:, None]


def correct_with_tfidf(
    splits: Splits, forecasts: list[Forecasts], tfidf: scipy.sparse.csr_array
) -> Float[np.ndarray, " queries"]:
    """Regresses each window's mean error in each variable."""
    point = forecasts[2].point.copy()
    best_losses: dict[int, float] = collections.defaultdict(lambda: np.inf)
    for count in LATEST_NOTE_COUNTS:
        features = [average_latest_notes(part, tfidf, count) for part in splits]
        features = [x - features[0].mean(axis=0) for x in features]
        kernels = [x @ features[0].T for x in features]
        for variable in np.unique(forecasts[0].queries.variable):
            masks = [f.queries.variable == variable for f in forecasts]
            samples = [f.queries.sample[rows] for f, rows in zip(forecasts, masks, strict=True)]
            errors = [(f.queries.value - f.point)[m] for f, m in zip(forecasts, masks, strict=True)]
            windows, index, sizes = np.unique(samples[0], return_inverse=True, return_counts=True)
            variances, basis = np.linalg.eigh(kernels[0][np.ix_(windows, windows)])
            projected = (np.bincount(index, errors[0]) / sizes) @ basis
            weights = basis @ (projected[:, None] / (variances[:, None] + PENALTIES))
            validation, scored = ((kernels[i][:, windows] @ weights)[samples[i]] for i in (1, 2))
            losses = ((errors[1][:, None] - validation) ** 2).sum(axis=0)
            if losses.min() < best_losses[variable]:
                best_losses[variable] = losses.min()
                point[masks[2]] = forecasts[2].point[masks[2]] + scored[:, losses.argmin()]
    return point


def replace_notes(splits: Splits, notes: Notes, history: float) -> Splits:
    table = dataclasses.replace(splits[0].table, notes=notes)
    replaced = []
    for part in splits:
        windows = part.windows.copy()
        for side, bound in enumerate((windows["origin"] - history, windows["origin"])):
            rows = notes.locate_rows(windows["record"], bound, windows["just_after"])
            windows["notes"][:, side] = rows
        replaced.append(dataclasses.replace(part, table=table, windows=windows))
    return replaced


def draw_noise_notes(samples: WindowSet, random: np.random.Generator) -> Notes:
    rows = samples.table.observations
    rows = rows.select_rows(np.sort(random.integers(len(rows), size=NOISE_NOTE_COUNT)))
    words = sorted({word for text in samples.table.notes.text[:200] for word in list_words(text)})
    texts = map(" ".join, random.choice(words, (NOISE_NOTE_COUNT, NOISE_WORD_COUNT)))
    return Notes(rows.record, rows.time, np.array(list(texts), object))


def score_seed(forecaster: Forecaster, split: str, seed: int) -> dict[str, float]:
    data = forecaster.load_evaluation_data(split=split)
    run = data.run.get_trained_run()
    stored_notes = data.stores.notes
    if run is None or stored_notes is None:
        raise InputError("these settings train no note correction; give --notes")
    task = run.task
    notes = data.samples.table.notes
    random = np.random.default_rng(seed)
    without_notes = run.build_pipeline(MllmReaders())
    uncorrected = run.builder.build_uncorrected_pipeline(run.weights, run.best)
    parts = data.dataset["train"], data.dataset["val"], data.samples
    splits = [without_notes.attach_prior(part) for part in parts]
    forecasts = [without_notes.compute_forecasts(part) for part in splits]

    def forecast_with_control(
        parts: Splits, reader: NoteReader, shuffle_seed: int | None = None
    ) -> Float[np.ndarray, " queries"]:
        arguments = uncorrected.compute_forecasts, task, reader.read_vectors, shuffle_seed
        correction = fit_note_correction(parts[0], parts[1], *arguments)
        pipeline = run.builder.build_pipeline(
            run.weights, run.best, MllmReaders(notes=reader), correction
        )
        steps = tuple(
            dataclasses.replace(step, shuffle_seed=shuffle_seed)
            if isinstance(step, NoteShift)
            else step
            for step in pipeline.postprocessors
        )
        return dataclasses.replace(pipeline, postprocessors=steps).compute_forecasts(parts[2]).point

    exchanged = dataclasses.replace(notes, text=random.permutation(notes.text))
    noise = draw_noise_notes(data.samples, random)
    points = {
        "no MLLM": forecasts[2].point,
        "notes": data.build_pipeline().compute_forecasts(splits[2]).point,
        "shuffled tokens": forecast_with_control(splits, stored_notes, seed),
        "shuffled texts": forecast_with_control(
            replace_notes(splits, exchanged, task.history), stored_notes
        ),
        "noise": forecast_with_control(
            replace_notes(splits, noise, task.history), ExtractedNotes(run.extractor)
        ),
        "TF-IDF": correct_with_tfidf(splits, forecasts, compute_tfidf(notes.text)),
    }
    return {
        name: metrics.compute_error_metrics(point, forecasts[2].queries, task)["mse"]
        for name, point in points.items()
    }


def main() -> None:
    parser = options.Parser("benchmarks.notes", __doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--split", default="test")
    parser.add_argument("--out", type=Path, help="a directory for the runs, to resume from")
    parser.add_source()
    arguments = parser.parse_args()
    logging.getLogger("mmists").setLevel("ERROR")
    settings = options.get_source_settings(arguments)
    tables: tuple[pd.DataFrame, ...] = ()
    rows = {}
    if not (arguments.config or settings.get("data.path")):
        settings |= {"data.history": "24h", "data.horizon": "6h", "data.description": DESCRIPTION}
        tables = generate_vitals(PATIENT_COUNT)
    for seed in arguments.seeds:
        chosen = settings | {"train.seed": seed}
        forecaster = Forecaster(config=arguments.config, settings=chosen, store=arguments.store)
        forecaster.fit(*tables, refit=False, run=arguments.out and arguments.out / f"seed-{seed}")
        rows[seed] = score_seed(forecaster, arguments.split, seed)
    scores = pd.DataFrame(rows).T
    base = scores.pop("no MLLM")
    changes = 100 * (scores.div(base, axis=0) - 1)
    print(f"MSE without the MLLM: {base.mean():.4g}")
    print(pd.concat([changes, changes.agg(["mean", "std"])]).map("{:+.2f} %".format))


if __name__ == "__main__":
    runner.prepare_jax()
    runner.run_command(main)
