"""Mounts /infill, /tokenize and /detokenize. The last two never load a model's engine."""

from fastapi import APIRouter, Request, Response

from luce.serve.http.endpoint import endpoint, run_job
from luce.serve.llama_cpp import tokenization
from luce.serve.llama_cpp.infill import InfillBody
from luce.serve.pool.pool import ModelPool


def llama_cpp_routes(pool: ModelPool) -> APIRouter:
    router = APIRouter()
    router.add_api_route("/infill", endpoint(pool, InfillBody), methods=["POST"])

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return Response(await run_job(pool, request, tokenization.tokenize), media_type="application/json")

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return Response(await run_job(pool, request, tokenization.detokenize), media_type="application/json")

    return router
