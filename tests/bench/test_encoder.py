"""`luce bench encoder`"""

import json

import pytest

SMALL = (
    *("model=qwen3.8-27b", "model.synthetic=true", "model.shapes.hidden_size=256", "draft=none", "hardware=cpu"),
    *("model.vision.layers=2", "model.vision.hidden_size=144", "model.vision.heads=2", "model.vision.ffn=72"),
    *("hardware.compute_units=1", "bench.rounds=1", "images.max_tokens=70"),
)


@pytest.mark.slow
def test_it_times_the_largest_square_image_with_resident_and_with_streamed_weights(luce_bench):
    result = json.loads(luce_bench("encoder", *SMALL, "images.step_ms=0", "--json"))
    assert (result["patches"], result["random_weights"]) == (4 * 8**2, True)
    assert result["streamed"]["planned_bytes"] < result["resident"]["planned_bytes"]
    assert all(0 < result[kind]["max_step_ms"] < result[kind]["milliseconds"] for kind in ("resident", "streamed"))
    assert "The vision encoder, on 256 patches" in luce_bench("encoder", *SMALL)
