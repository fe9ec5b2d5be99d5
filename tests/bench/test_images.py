"""`luce bench images`, which starts a real server on a tiny Qwen with a random projector."""

import json

import pytest

from luce.bench.images import ImagesResult, Screenshots, images_report
from luce.models.vision.families.idefics3 import TilingProcessor
from luce.serve.images.decoding import decode_image
from luce.serve.images.processed import ProcessedImage
from luce.serve.images.sources import ImageSource
from support.image_requests import SEEING_QWEN


@pytest.mark.slow
def test_a_lone_image_and_a_burst_beside_a_stream_are_timed(luce_bench):
    own = ["bench.images.tokens=64", "bench.images.burst=2", "bench.images.burst_tokens=150", "bench.rounds=2"]
    result = ImagesResult.model_validate(json.loads(luce_bench("images", *SEEING_QWEN, *own, "--json")))
    first = result.first_token
    assert (first.image_tokens, result.burst_image_tokens, len(result.bursts)) == (64, 144, 2)
    assert 64 < first.prompt_tokens < 128 and 0 < first.engine_ms < first.client_ms
    assert all(0 < each.median_gap_ms <= each.max_gap_ms for each in result.bursts)

    with_peer = result.model_copy(update={"first_token": first.model_copy(update={"llama_cpp_ms": 123.45})})
    assert "llama.cpp" not in images_report(result)
    assert ["llama.cpp's", "engine", "123.5"] in [line.split() for line in images_report(with_peer).splitlines()]


def test_no_tile_of_a_screenshot_could_come_from_the_prefix_cache():
    processor = TilingProcessor(patch_size=16, merge_size=4, max_tokens=20, tile_pixels=128, longest_edge=256)
    screenshots, digests = Screenshots(processor, 16), []
    for _ in range(3):
        url = screenshots.next_request()["messages"][0]["content"][0]["image_url"]["url"]
        digests += ProcessedImage.of(decode_image(ImageSource(url).file(), 1), processor).digests
    assert len(set(digests)) == 3 * 5
