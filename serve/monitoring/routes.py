"""The routes that report on the server. Each takes `?model=NAME`."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from luce.engine.ipc.process import EngineDown
from luce.serve.monitoring.pool_metrics import exposition
from luce.serve.monitoring.props import live_props, model_status
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.served import ModelState, ServedModel


def report_routes(pool: ModelPool) -> APIRouter:
    router = APIRouter()

    @router.get("/props")
    async def props(model: str | None = None) -> Response:
        served = pool.choose(model)
        await served.service.template_probed()
        models = {"models": [{"id": each.name} | model_status(each) for each in pool.models]}
        return JSONResponse(served.props | live_props(served.service) | model_status(served) | models)

    @router.get("/metrics")
    async def metrics(model: str | None = None) -> Response:
        models = [pool.choose(model)] if model else pool.models
        return Response(exposition(models), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def health_routes(pool: ModelPool) -> APIRouter:
    router = APIRouter()

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health(model: str | None = None) -> Response:
        """The server is healthy while it has started up, and any model can take a request."""
        served = pool.choose(model)
        is_starting = pool.default.state is ModelState.LOADING and not pool.default.loads
        reasons = [_unavailable_reason(each) for each in ([served] if model or is_starting else pool.models)]
        models = {"models": {each.name: each.state for each in pool.models}}
        if all(reasons):
            return JSONResponse({"status": "unavailable", "reason": reasons[0]} | models, 503)
        synthetic = served.service.model.synthetic
        return JSONResponse({"status": "ok", "context_length": served.context, "synthetic_weights": synthetic} | models)

    return router


def _unavailable_reason(served: ServedModel) -> str | None:
    """A model that is unloaded is available, because a request loads it."""
    is_first_load = served.state is ModelState.LOADING and not served.loads
    if served.state is ModelState.LOADED or is_first_load or served.service.is_draining:
        try:
            _ = served.service.plan
        except EngineDown as error:
            return str(error)
    return served.error
