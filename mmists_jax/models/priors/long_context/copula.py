"""The Gaussian copula that joins the marginal forecasts of one series' queries."""

from typing import Any

from jaxtyping import Float

from mmists_jax.runtime.devices import Tensor

# The length scales of exponential and of Gaussian kernels, over the logarithm of the lead time.
ROUGH_SCALES = (0.1, 0.5, 2.0, 1e4)
SMOOTH_SCALES = (0.3, 1.5)
# The last kernel is white noise.
KERNEL_COUNT = len(ROUGH_SCALES) + len(SMOOTH_SCALES) + 1


def compute_correlation(
    loadings: Float[Tensor, "queries kernels"], log_lead: Float[Tensor, " queries"]
) -> Float[Tensor, "queries queries"]:
    """Returns the correlation matrix of the queries' normal scores. Works in NumPy and JAX.

    Args:
        loadings: Each query's weights of the kernels, with a Euclidean norm of 1.
        log_lead: The logarithm of each query's time after the newest observation.
    """
    xp: Any = loadings.__array_namespace__()
    distance = xp.abs(log_lead[:, None] - log_lead[None])
    kernels = [xp.exp(-distance / scale) for scale in ROUGH_SCALES]
    kernels += [xp.exp(-0.5 * (distance / scale) ** 2) for scale in SMOOTH_SCALES]
    kernels.append(xp.eye(len(log_lead)))
    return (xp.stack(kernels, axis=2) * loadings[:, None] * loadings[None]).sum(axis=2)
