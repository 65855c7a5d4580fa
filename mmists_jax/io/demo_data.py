"""Synthetic vital signs and notes, for the demo and tests."""

import numpy as np
import pandas as pd

DESCRIPTION = "The data are generated vital signs of patients on a ward."
START = pd.Timestamp("2025-01-06")
HOURS = 48

# Typical level, spread between patients, noise, mean hours between readings, and effect of fever.
_VITALS = {
    "heart_rate": (80, 9, 3.0, 0.8, 22),
    "systolic_bp": (122, 12, 5.0, 1.5, -16),
    "temperature": (36.9, 0.25, 0.12, 2.5, 1.2),
    "lactate": (1.6, 0.25, 0.12, 8.0, 0.7),
}
# By the sign of the episode that starts about four hours after the note; 0 for no episode.
_NOTES = {
    1: [
        "Wound looks infected, fever expected.",
        "Blood cultures positive, likely sepsis.",
        "New cough and chills, suspect infection.",
    ],
    -1: [
        "Sedation and cooling ordered.",
        "Sedative and beta blocker ordered.",
        "Will start cooling and sedation.",
    ],
    0: ["Family visited.", "Ate lunch and watched television.", "Bed linen changed."],
}


def generate_vitals(patients: int, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A long table (id, time, variable, value) and its notes (id, time, text)."""
    random = np.random.default_rng(seed)
    rows = []
    notes = []
    for patient in range(patients):
        name = f"generated-{patient:04d}"
        admitted = random.uniform(0, 24 * 28)
        note_hours = np.arange(4, HOURS - 8, 14) + random.uniform(0, 8, 3)
        kinds = random.integers(-1, 2, len(note_hours))
        for at, kind in zip(note_hours, kinds, strict=True):
            notes.append((name, admitted + at, random.choice(_NOTES[kind])))
        for variable, (level, spread, noise, gap, effect) in _VITALS.items():
            hours = np.sort(random.uniform(0, HOURS, 1 + random.poisson(HOURS / gap)))
            episodes = np.exp(-(((hours[:, None] - note_hours[None] - 8) / 3) ** 2)) @ kinds
            daily = 0.5 * np.sin(2 * np.pi * (admitted + hours - 10) / 24)
            values = level + spread * (random.normal() + daily) + effect * episodes
            values += random.normal(0, noise, len(hours))
            for at, value in zip(hours, values, strict=True):
                rows.append((name, admitted + at, variable, round(value, 2)))
    vitals = pd.DataFrame(rows, columns=["id", "time", "variable", "value"])
    note_table = pd.DataFrame(notes, columns=["id", "time", "text"])
    for table in (vitals, note_table):
        table["time"] = (START + pd.to_timedelta(table["time"], unit="h")).dt.round("min")
    # Rounding gives a few readings the same minute.
    return vitals.drop_duplicates(["id", "time", "variable"], ignore_index=True), note_table
