"""The HTTP server of `mmists serve`. It needs the extra `mmists[serve]`."""

from mmists_jax.errors import InputError

try:
    import fastapi  # noqa: F401
    import uvicorn  # noqa: F401
except ModuleNotFoundError as error:
    raise InputError(
        f"the server needs {error.name}, which comes with the extra `mmists[serve]`"
    ) from None
