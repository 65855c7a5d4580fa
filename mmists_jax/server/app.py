"""The FastAPI application."""

import asyncio
import importlib.metadata
import json
import logging
import secrets
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import fastapi
import pydantic
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from mmists_jax.errors import InputError
from mmists_jax.forecaster import Forecaster
from mmists_jax.server import schemas
from mmists_jax.server.messages import describe_input_error
from mmists_jax.server.routes import ROUTES, Route
from mmists_jax.server.served_model import ServedModel

log = logging.getLogger("mmists")

MAX_PROBLEM_COUNT = 10
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not UTF-8."},
    413: {"description": f"The body has more than {schemas.MAX_BODY_BYTE_COUNT:,} bytes."},
    422: {"description": "A field is invalid, or exceeds a limit.", "model": schemas.ErrorResponse},
}


def create_app(get_model: Callable[[], ServedModel], api_key: str | None = None) -> fastapi.FastAPI:
    """Returns the application. With `api_key`, each POST needs it as a bearer token."""
    app = fastapi.FastAPI(
        title="mmists", version=importlib.metadata.version("mmists"), redoc_url=None
    )
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=schemas.MAX_BODY_BYTE_COUNT)
    app.add_exception_handler(RequestValidationError, _handle_invalid_body)
    # Requests run in turn, which bounds memory. The readers also change the warning filters of the
    # whole process, which is not thread-safe.
    executor = ThreadPoolExecutor(1)
    router = (
        fastapi.APIRouter(responses=_ERROR_RESPONSES)
        if api_key is None
        else _build_keyed_router(api_key)
    )
    for route in ROUTES:
        router.add_api_route(
            f"/{route.method}",
            _build_endpoint(route, get_model, executor),
            methods=["POST"],
            name=route.method,
            description=getattr(Forecaster, route.method).__doc__.splitlines()[0],
            response_model=_build_response_type(route),
        )
    app.include_router(router)

    @app.get("/health")
    async def get_health() -> schemas.Health:
        """Answers once the model is warm, even while another request runs."""
        return schemas.Health(status="ok", model=get_model().name)

    specification = app.openapi()

    def add_examples() -> dict[str, Any]:
        for route in ROUTES:
            content = specification["paths"][f"/{route.method}"]["post"]["requestBody"]["content"]
            content["application/json"]["example"] = route.select_fields(get_model().example)
        return specification

    app.openapi = add_examples  # type: ignore[method-assign]
    return app


def _build_keyed_router(api_key: str) -> fastapi.APIRouter:
    def check_key(
        token: Annotated[HTTPAuthorizationCredentials, fastapi.Depends(HTTPBearer())],
    ) -> None:
        if not secrets.compare_digest(token.credentials.encode(), api_key.encode()):
            raise fastapi.HTTPException(401, "The API key is wrong", {"WWW-Authenticate": "Bearer"})

    responses = _ERROR_RESPONSES | {401: {"description": "The API key is missing or wrong."}}
    return fastapi.APIRouter(dependencies=[fastapi.Depends(check_key)], responses=responses)


def _build_response_type(route: Route) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = {route.result_key: list[dict[str, schemas.Cell]]}
    return pydantic.create_model(
        f"{route.method}_response", **fields, warnings=list[str], model=str
    )


def _build_endpoint(
    route: Route, get_model: Callable[[], ServedModel], executor: ThreadPoolExecutor
) -> Callable[..., Any]:
    def answer_request(body: schemas.TableRequest) -> fastapi.Response:
        model = get_model()
        try:
            content = route.compute_response(model.forecaster, model.name, body)
        except InputError as error:
            return _build_error_response([describe_input_error(error, body)])
        except Exception as error:  # its message may quote a row, so only its stack is logged
            stack = "".join(traceback.format_tb(error.__traceback__))
            log.error(f"/{route.method} raised {type(error).__name__} at\n{stack}")
            return fastapi.responses.JSONResponse({"detail": "Internal Server Error"}, 500)
        return fastapi.Response(content, media_type="application/json")

    async def run_in_executor(body: route.request_type) -> fastapi.Response:  # type: ignore[name-defined]
        return await asyncio.wrap_future(executor.submit(answer_request, body))

    return run_in_executor


def _handle_invalid_body(request: Any, error: Any) -> fastapi.Response:
    """FastAPI's own handler would send back every invalid input, which may be a whole table."""
    problems = error.errors()[:MAX_PROBLEM_COUNT]
    return _build_error_response(
        [schemas.Problem.model_construct(**problem) for problem in problems]
    )


def _build_error_response(problems: list[schemas.Problem]) -> fastapi.Response:
    content = json.dumps({"detail": list(map(dict, problems))})
    return fastapi.Response(content, 422, media_type="application/json")
