"""The released `luce.serve.app`, `routes` and `server`, which took one Service where the present ones take a pool."""

import asyncio
import socket
from collections.abc import Callable

from fastapi import APIRouter, FastAPI

from luce.engine.startup.loading import Prepared
from luce.engine.startup.memory import MemoryPlan
from luce.serve.chat.conversation import Json
from luce.serve.http import app, routes, server
from luce.serve.http.admission import Service
from luce.serve.http.errors import ApiError
from luce.serve.http.server import listen
from luce.serve.model import Model
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.served import ModelState, ServedModel
from luce.serve.pool.startup import ModelToServe, open_pool, plan_alone

__all__ = ["Server", "api_routes", "create_app", "listen", "serve"]

_NO_PLAN = MemoryPlan(0, 0, 0, 0, 0, 0, None, 0, 0, None, 0, 0)


class _CallersModel(ServedModel):
    """The caller runs this model's engine, so the model always counts as loaded."""

    def __init__(self, service: Service, props: Json) -> None:
        super().__init__(service, props, _never_run, _NO_PLAN)
        self.state = ModelState.LOADED

    @property
    def plan(self) -> MemoryPlan:
        return self.service.plan

    @property
    def idle_timeout(self) -> float:
        return float("inf")


class _CallersPool(ModelPool):
    def __init__(self, service: Service, props: Json) -> None:
        super().__init__([_CallersModel(service, props)])

    async def unload(self, *models: ServedModel) -> None:
        raise ApiError("the program that made this server runs its engine, so the model cannot be unloaded")


async def _never_run(_: Callable[[MemoryPlan], None]) -> None:
    raise AssertionError("a model that is always loaded is never started")


def create_app(service: Service, props: Json) -> FastAPI:
    return app.create_app(_CallersPool(service, props))


def api_routes(service: Service) -> APIRouter:
    return routes.api_routes(_CallersPool(service, {}))


def serve(listener: socket.socket, model: Model, prepared: Prepared, props: Json) -> None:
    server.serve(listener, open_pool([ModelToServe(model, prepared, props, plan_alone(prepared))]))


class Server(server.Server):
    def __init__(self, service: Service, props: Json, engine: asyncio.Task[None]) -> None:
        super().__init__(_CallersPool(service, props))
        self._engine = engine

    async def on_tick(self, counter: int) -> bool:
        return self._engine.done() or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.cancel()
        await asyncio.wait([self._engine])
        await super().shutdown(sockets)
