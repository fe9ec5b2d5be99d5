"""Tells the log, and the commands that look for a running server, which models it serves."""

import asyncio

from luce.progress import notice
from luce.serve.clients import discovery
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.served import ModelState, ServedModel


class Announcer:
    def __init__(self, pool: ModelPool, host: str, port: int) -> None:
        self._pool, self._host, self._port = pool, host, port
        self._recording: asyncio.Task[None] | None = None
        self._has_probed_templates = False

    def announce(self, served: ServedModel) -> None:
        if served.state is ModelState.FAILED and not self._pool.has_failed:
            notice(f"{served.name} failed to load: {served.error}")
        if served.state is ModelState.LOADED:
            self._record()
            self._recording = self._recording or asyncio.create_task(self._record_with_templates())
            hardware, url = served.config.hardware.name, discovery.url_of(self._host, self._port)
            notice(f"Serving {served.name} on {hardware} at {url}/v1 with a context of {served.context} tokens.")

    async def _record_with_templates(self) -> None:
        for served in self._pool.models:
            await served.service.template_probed()
        self._has_probed_templates = True
        self._record()

    def _record(self) -> None:
        discovery.record(*map(self._endpoint_of, self._pool.models))

    def _endpoint_of(self, served: ServedModel) -> discovery.Endpoint:
        model = served.service.model
        capabilities = model.capabilities if self._has_probed_templates else None
        images = model.image_processor is not None
        return discovery.endpoint_of(model.config, self._host, self._port, served.context, capabilities, images=images)
