"""The result of `evaluate` as tables."""

import textwrap
from typing import Any

import pandas as pd

from mmists_jax.errors import format_count, format_names
from mmists_jax.evaluation.bootstrap import CONFIDENCE_LEVEL, list_interval_warnings
from mmists_jax.reporting.group_scores import build_group_table, describe_groups

BASELINES = {
    "last_value": "last value",
    "history_mean": "history mean",
    "exponential_smoothing": "smoothing",
    "seasonal_naive": "seasonal naive",
}
OTHERS = "given forecasts"
LINE_WIDTH = 100
MAX_LABEL_WIDTH = 40
SKILL_LEGEND = (
    "Skill is the MSE over that of the last value or the history mean, whichever is better, so "
    "below 1 is better."
)
IMPORTANCE_LEGEND = (
    "Importance is the rise in pinball loss when a feature is taken from other windows, with its "
    f"{CONFIDENCE_LEVEL:.0%} interval."
)


def format_summary_line(result: dict[str, Any]) -> str:
    """Returns a line that says which samples and targets were scored."""
    line = f"{result['split']}: {result['samples']:,} samples, {result['targets']:,} targets"
    if result.get("before_refit"):
        line += ", held out and scored before the refit"
    if trained_count := result.get("trained_samples"):
        line += f", after leaving out {trained_count:,} samples that the run trained on"
    if unscored := result["unscored_variables"]:
        line += f"; not in the overall scores: {format_names(unscored)}"
    return line


def get_baseline_scores(result: dict[str, Any]) -> dict[str, Any]:
    """Returns each baseline's scores, by its display name."""
    return {BASELINES[name]: scores for name, scores in result["baselines"].items()}


def build_overall_table(result: dict[str, Any]) -> pd.DataFrame:
    """Returns the formatted overall scores, with a row for each method."""
    rows = {"mmists" if result["mllm"] else "mmists, no MLLM": result}
    if "without_mllm" in result:
        rows["same run, --no-mllm"] = result["without_mllm"]
    if "forecasts" in result:
        rows[OTHERS] = result["forecasts"]
    rows |= get_baseline_scores(result)
    columns = {"mse": "MSE", "skill": "skill", "mae": "MAE"}
    columns |= {"coverage": "80% coverage", "coverage_95": "95% coverage"}
    columns |= {"pinball": "pinball", "crps": "CRPS"}
    return _format_table(rows, columns)


def build_variable_table(result: dict[str, Any]) -> pd.DataFrame:
    """Returns the formatted scores and the other methods' MSEs, with a row for each variable."""
    baseline_scores = {OTHERS: result["forecasts"]} if "forecasts" in result else {}
    rows = {variable: dict(metrics) for variable, metrics in result["per_variable"].items()}
    columns = {"targets": "targets", "mse": "MSE", "skill": "skill", "mae": "MAE"}
    columns |= {"pinball": "pinball", "crps": "CRPS", "coverage": "covered"}
    columns |= {"rmse_in_units": "RMSE, own units", "mae_in_units": "MAE, own units"}
    for label, baseline in (baseline_scores | get_baseline_scores(result)).items():
        columns[label] = f"{label} MSE"
        for variable, row in rows.items():
            row[label] = baseline["per_variable"][variable]["mse"]
    return _format_table(rows, columns)


def format_comparison(difference: dict[str, dict[str, Any]]) -> str:
    """Describes `result["difference"]`: the model's errors minus another method's."""
    records = difference["mse"]["records"]
    if records == 1:
        basis = "no interval, as the split has only 1 record"
    else:
        basis = f"{CONFIDENCE_LEVEL:.0%} paired bootstrap interval over {records:,} records"
    lines = [f"mmists minus the {OTHERS} ({basis}):"]
    for name, metrics in difference.items():
        lines.append(f"{name.upper()} {metrics['estimate']:+.4g}")
        if records > 1:
            verdict = "within noise"
            if metrics["high"] < 0 or metrics["low"] > 0:
                verdict = f"mmists is {'better' if metrics['high'] < 0 else 'worse'}"
            lines[-1] += f" [{metrics['low']:+.4g}, {metrics['high']:+.4g}]: {verdict}"
    return "\n".join(lines + list_interval_warnings(records))


def format_mllm_effect(result: dict[str, Any]) -> str:
    """Describes the relative change in MSE that the MLLM causes, with its interval."""
    effect = result["mllm_effect"]["mse"]
    base = result["without_mllm"]["mse"]
    if not (base and (effect["estimate"] or effect["low"] or effect["high"])):
        return "The MLLM changes no forecast of this table."
    line = f"The MLLM changes the MSE by {effect['estimate'] / base:+.1%}"
    if effect["low"] is None:
        return f"{line} (no interval, as the split has one id and period)."
    verdict = "a gain" if effect["high"] < 0 else "a loss" if effect["low"] > 0 else "within noise"
    line += (
        f" [{effect['low'] / base:+.1%}, {effect['high'] / base:+.1%}]: {verdict} "
        f"({CONFIDENCE_LEVEL:.0%} paired bootstrap interval over {effect['records']:,} ids or "
        "periods)."
    )
    return " ".join([line, *list_interval_warnings(effect["records"])])


def format_result(result: dict[str, Any]) -> str:
    """Returns the text that `mmists evaluate` prints for `result`."""
    compared = [format_comparison(result["difference"])] if "difference" in result else []
    compared += [format_mllm_effect(result)] if "mllm_effect" in result else []
    overall = build_overall_table(result)
    by_variable = build_variable_table(result)
    tables = [_render_table(overall), *compared, _render_table(by_variable)]
    parts = [format_summary_line(result), *tables, SKILL_LEGEND]
    parts += [format_threshold(*item) for item in result.get("thresholds", {}).items()]
    parts += [format_aggregate(result["aggregate"])] if "aggregate" in result else []
    if groups := result.get("groups"):
        parts += [_render_table(build_group_table(groups)), describe_groups(groups)]
    if "importance" in result:
        rows = {row["feature"]: row for row in result["importance"]}
        columns = {name: name for name in ("kind", "importance", "low", "high", "relative")}
        parts += [_render_table(_format_table(rows, columns)), IMPORTANCE_LEGEND]
    return _wrap_lines("\n\n".join(parts))


def format_threshold(variable: str, scores: dict[str, Any]) -> str:
    """Returns the Brier score and the reliability table of one variable's threshold."""
    rows = {f"{row['low']:.0%} to {row['high']:.0%}": row for row in scores["reliability"]}
    columns = {"targets": "targets", "forecast": "mean p_above", "observed": "were above"}
    return (
        f"{variable} was above {scores['threshold']:g} in {scores['base_rate']:.1%} of "
        f"{scores['targets']:,} targets, which are of {scores['exceeding_id_count']:,} of "
        f"{format_count(scores['id_count'], 'id')}.\nBrier score {scores['brier']:.4g}, against "
        f"{scores['base_rate_brier']:.4g} for that base rate; lower is better.\n"
        + _format_table(rows, columns).to_string()
    )


def format_aggregate(scores: dict[str, Any]) -> str:
    """Returns the text on `result["aggregate"]`, with each threshold beside its logistic fit."""
    statistic = scores["statistic"]
    columns = {"targets": "targets", "mae": "MAE", "crps": "CRPS", "coverage": "80% coverage"}
    rows = {"mmists": scores, "last value": scores["last_value"]}
    rows |= {f"mmists: {name}": row for name, row in scores["per_variable"].items()}
    parts = [
        f"The {statistic} of each variable's targets in a window:\n"
        + _render_table(_format_table(rows, columns))
    ]
    for name, events in scores["thresholds"].items():
        rows = {"mmists": events, "logistic fit to the last value": events["logistic"]}
        comparison = _format_table(rows, {"brier": "Brier", "auroc": "AUROC"})
        parts += [format_threshold(f"The {statistic} of {name}", events), _render_table(comparison)]
    return "\n\n".join(parts)


def format_fold_scores(scores: list[dict[str, Any]]) -> str:
    """Returns a backtest's scores as text, with a column for each fold."""
    rows = {}
    columns = {"tested": "tested", "targets": "targets", "mse": "MSE"}
    for result in scores:
        others = {
            f"{k} MSE": baseline["mse"] for k, baseline in get_baseline_scores(result).items()
        }
        for name, threshold in result.get("thresholds", {}).items():
            others[f"{name} Brier"] = threshold["brier"]
            others[f"{name} base rate's Brier"] = threshold["base_rate_brier"]
        rows[f"fold {result['fold']}"] = result | others
        columns |= {label: label for label in others}
    columns |= {"skill": "skill", "pinball": "pinball", "coverage": "80% coverage"}
    return _wrap_lines(f"{_render_table(_format_table(rows, columns).T)}\n\n{SKILL_LEGEND}")


def _render_table(table: pd.DataFrame) -> str:
    """Returns the table as text. Columns beyond `LINE_WIDTH` continue below, with their labels."""
    table = table.rename(index=_shorten_label)
    label_width = max(map(len, table.index))
    blocks: list[list[str]] = []
    line_width = LINE_WIDTH
    for name, cells in table.items():
        width = 2 + max(map(len, [str(name), *cells]))
        if line_width + width > LINE_WIDTH:
            blocks.append([])
            line_width = label_width
        blocks[-1].append(str(name))
        line_width += width
    return "\n\n".join(table[names].to_string() for names in blocks)


def _shorten_label(label: str) -> str:
    """Keeps both ends, as long names often differ only in one of them."""
    half = (MAX_LABEL_WIDTH - 3) // 2
    return label if len(label) <= MAX_LABEL_WIDTH else f"{label[:half]}...{label[-half:]}"


def _wrap_lines(text: str) -> str:
    lines = text.split("\n")
    return "\n".join(x if len(x) <= LINE_WIDTH else textwrap.fill(x, LINE_WIDTH) for x in lines)


def _format_table(rows: dict[str, dict[str, Any]], columns: dict[str, str]) -> pd.DataFrame:
    percentages = "coverage", "coverage_95", "forecast", "observed", "relative"
    formats = dict.fromkeys(columns, ".4g") | dict.fromkeys(percentages, ".1%")
    formats |= {"targets": ",", "tested": "", "kind": ""}
    cells = [
        ["" if row.get(key) is None else format(row[key], formats[key]) for key in columns]
        for row in rows.values()
    ]
    return pd.DataFrame(cells, list(rows), list(columns.values()))
