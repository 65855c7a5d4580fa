"""The method in plain NumPy, one unpadded sample at a time. `w` maps names to weights."""

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.special import logit

KNOT_LEVELS = [0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99]


def apply_linear(w, name, x):
    return x @ w[f"{name}.kernel"] + w[f"{name}.bias"]


def normalise_rms(x):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 1e-6)


def compute_softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def apply_mlp(w, name, x):
    return apply_linear(w, f"{name}.output", np.maximum(apply_linear(w, f"{name}.hidden", x), 0))


def apply_attention(w, name, x, memory, heads):
    q = np.split(apply_linear(w, f"{name}.query", x), heads, axis=1)
    k = np.split(memory @ w[f"{name}.key_kernel"], heads, axis=1)
    v = np.split(apply_linear(w, f"{name}.value", memory), heads, axis=1)
    mixed = [compute_softmax(q[h] @ k[h].T / np.sqrt(q[h].shape[1])) @ v[h] for h in range(heads)]
    return apply_linear(w, f"{name}.output", np.hstack(mixed))


def list_layers(w, name):
    return sorted({key[: len(name) + 9] for key in w if key.startswith(f"{name}.layers.")})


def apply_transformer(w, name, x, heads):
    for layer in list_layers(w, name):
        x = x + apply_attention(w, f"{layer}.attention", normalise_rms(x), normalise_rms(x), heads)
        x = x + apply_mlp(w, f"{layer}.feed_forward", normalise_rms(x))
    return x


def embed_time(w, times):
    angle = np.outer(times, w["time_embedding.frequency"]) + w["time_embedding.phase"]
    return np.column_stack([angle[:, 0], np.sin(angle[:, 1:])])


def encode_history(w, variable, times, values):
    e = apply_linear(
        w, "temporal_encoder.value_embedding", np.column_stack([values, np.ones(len(values))])
    )
    z = np.vstack([w["variable_embedding"][variable], embed_time(w, times) + e])
    return apply_transformer(w, "temporal_encoder", z, heads=1).mean(axis=0)


def encode_variables(w, h, heads):
    return apply_transformer(w, "variable_encoder", h, heads)


def apply_qbe(w, tokens, heads, time_embedding=0):
    memory = normalise_rms(apply_linear(w, "qbe.projection", tokens)) + time_embedding
    q = w["qbe.queries"]
    for layer in list_layers(w, "qbe"):
        q = q + apply_attention(
            w, f"{layer}.self_attention", normalise_rms(q), normalise_rms(q), heads
        )
        q = q + apply_attention(w, f"{layer}.cross_attention", normalise_rms(q), memory, heads)
        q = q + apply_mlp(w, f"{layer}.feed_forward", normalise_rms(q))
    return q


def apply_alignment(w, h_ists, h_mm, heads):
    return apply_attention(
        w, "alignment.attention", normalise_rms(h_ists), normalise_rms(h_mm), heads
    )


def compute_gate(w, statistics):
    """[series weight, multimodal weight] for each variable."""
    score = apply_mlp(w, "gate.mlp", statistics)
    return compute_softmax(np.hstack([np.zeros_like(score), score]))


def apply_predictor(w, h, times):
    kernel = np.vstack([w["predictor.from_variable.kernel"], w["predictor.from_query.kernel"]])
    bias = w["predictor.from_variable.bias"] + w["predictor.from_query.bias"]
    first = np.maximum(np.hstack([normalise_rms(h), embed_time(w, times)]) @ kernel + bias, 0)
    return apply_mlp(w, "predictor", first)[:, 0]


def integrate_quantile_function(knots):
    """The mean of the function through `knots` that is piecewise linear in the level's logit."""
    quantile_function = make_interp_spline(logit(KNOT_LEVELS), knots, k=1)
    return quantile_function(logit((np.arange(2000) + 0.5) / 2000)).mean()


def apply_adapter(w, h, phi, levels, features, scale, prior_knots, prior_hidden, effects):
    """One query's mean and knots. `levels` are its series' anchors, with the season added."""
    low, median, high = (prior_knots[KNOT_LEVELS.index(level)] for level in (0.1, 0.5, 0.9))
    spread = (high - low) / 2
    prior_features = [
        np.arcsinh(2 * median),
        (1 + np.log(spread + 1e-3)) / 2,
        ((high - median) - (median - low)) / (spread + 1e-6),
        np.arcsinh((levels[0] - median) / (spread + 1e-3)) if len(levels) else 0,
    ]
    first = apply_linear(w, "from_query", np.hstack([phi, features, prior_features]))
    first += apply_linear(w, "from_variable", normalise_rms(h))
    first += apply_linear(w, "from_prior", prior_hidden)
    hidden = np.maximum(apply_linear(w, "hidden", np.maximum(first, 0)), 0)
    output = apply_linear(w, "output", hidden)
    if scale == 0:
        output[:] = 0
    shift, relative_shift, mean_shift, log_spread, skew, prior_logit = output[:6]

    mixture = compute_softmax(np.hstack([prior_logit + 4, output[20:]]))
    center = mixture @ np.hstack([median, levels]) + 0.3 * (scale * shift + spread * relative_shift)
    if effects is not None and scale > 0:
        center += 0.3 * apply_linear(w, "plan_gains", hidden) @ effects

    knots = [0.0]
    for index, log_gap in enumerate(output[6:20]):
        side = 1 if KNOT_LEVELS[index] >= 0.5 else -1
        prior_gap = prior_knots[index + 1] - prior_knots[index]
        logistic_gap = logit(KNOT_LEVELS[index + 1]) - logit(KNOT_LEVELS[index])
        factor = np.exp(np.clip((log_spread + side * skew) / 2 + log_gap / 4, -9, 5))
        knots.append(knots[-1] + factor * (0.97 * prior_gap + 0.015 * spread * logistic_gap))
    knots = np.array(knots) - knots[KNOT_LEVELS.index(0.5)] + center
    interval_width = knots[KNOT_LEVELS.index(0.9)] - knots[KNOT_LEVELS.index(0.1)]
    return integrate_quantile_function(knots) + 0.1 * interval_width * mean_shift, knots


def compute_statistics(histories):
    longest = max(1, *(len(x) for _, x in histories))
    return np.array(
        [
            [
                np.arcsinh(x.mean()),
                np.arcsinh(4 * x.std()),
                1 - len(x) / longest,
                np.log1p(len(x)) / 2,
            ]
            if len(x)
            else [0, 0, 1, 0]
            for _, x in histories
        ]
    )


def compute_forecast(w, histories, tokens, query_variables, query_times, heads):
    """`histories` has (times, standardised values) for each variable."""
    h = np.stack([encode_history(w, n, t, np.arcsinh(x)) for n, (t, x) in enumerate(histories)])
    h_ists = encode_variables(w, h + w["variable_embedding"], heads)
    aligned = apply_alignment(w, h_ists, apply_qbe(w, tokens, heads), heads)
    weight = compute_gate(w, compute_statistics(histories))
    fused = weight[:, :1] * h_ists + weight[:, 1:] * aligned
    return apply_predictor(w, fused[query_variables], query_times)
