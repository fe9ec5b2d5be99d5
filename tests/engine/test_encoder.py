"""The encoder's runtime: its steps, its memory, and the weights that it holds at a time."""

import threading
from contextlib import closing
from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from luce.codegen.encoder.generate import generate_encoder
from luce.conf.compose import load_config
from luce.engine.images import encoder as runtime
from luce.engine.images.encoder import VisionEncoder, even_chunks, in_steps
from luce.engine.images.encoder_build import MIB, encoder_memory
from luce.engine.runtime.executor import Executor
from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.models.reference.weights import WeightReader
from luce.models.sources.projectors import dequantized_projector, projector_header
from luce.models.sources.resolve import header_for
from luce.models.vision import vision_network
from luce.models.vision.shapes import header_of_shapes
from support.encoders import TINY_QWEN, noise, prepared_on, random_projector
from support.targets import CPU, GPUS


@pytest.fixture(scope="module", params=[pytest.param(*CPU.values, id="cpu", marks=pytest.mark.slow), GPUS[0]])
def prepared(request, tmp_path_factory):
    file = random_projector(tmp_path_factory.mktemp("projector"), TINY_QWEN)
    return prepared_on(request.param, file, "kernels.gpu.encoder.chunk_patches=256")


@pytest.fixture
def pixels(prepared):
    return noise(vision_network(ModelFile(prepared.projector).header), 20, 30)


@pytest.fixture
def executors(monkeypatch):
    """Every executor that an encoder opens, each with the weight groups that it holds and the most that it has held."""
    opened = []

    class Watched(Executor):
        def __init__(self, *arguments, **settings):
            super().__init__(*arguments, **settings)
            self.groups, self.max_groups, self.loads, self.is_open = set(), 0, 0, True
            opened.append(self)

        def set_resident(self, group, resident):
            super().set_resident(group, resident)
            self.groups = self.groups | {group} if resident else self.groups - {group}
            self.max_groups = max(self.max_groups, len(self.groups))

        def load_tensor(self, name, data):
            super().load_tensor(name, data)
            self.loads += 1

        def close(self):
            super().close()
            self.is_open = False

    monkeypatch.setattr(runtime, "Executor", Watched)
    return opened


def test_a_resident_encoder_loads_its_weights_at_the_first_image_and_only_then(prepared, pixels, executors):
    with closing(VisionEncoder(prepared)) as encoder:
        assert executors == []
        assert np.array_equal(encoder.encode_at_once(pixels), encoder.encode_at_once(pixels))
        (executor,) = executors
        assert executor.is_open and executor.loads == len(prepared.build.manifest.tensors)
    assert not executor.is_open


def test_steps_go_on_while_the_host_is_slow_to_cut_the_patches(prepared, pixels, monkeypatch):
    may_cut, cut = threading.Event(), runtime.cut_into_patches
    with closing(VisionEncoder(prepared)) as encoder:
        expected = encoder.encode_at_once(pixels)
        monkeypatch.setattr(runtime, "cut_into_patches", lambda *given: may_cut.wait(10) and cut(*given))
        steps = encoder.encode_pixels(pixels)
        assert len(list(islice(steps, 5))) == 5
        may_cut.set()
        with pytest.raises(StopIteration) as end:
            while True:
                next(steps)
    assert np.array_equal(end.value.value, expected)


def test_a_streamed_encoder_holds_one_stage_at_a_time_and_gives_the_same_embeddings(prepared, pixels, executors):
    streamed = VisionEncoder(prepared, resident=False).encode_at_once(pixels)
    assert [(each.max_groups, each.is_open) for each in executors] == [(1, False)]
    with closing(VisionEncoder(prepared)) as encoder:
        assert np.array_equal(encoder.encode_at_once(pixels), streamed)


def test_a_build_starts_with_no_weights(prepared):
    with Executor(prepared.build, pages=1, slots=1) as executor, pytest.raises(LuceError, match="has no memory"):
        tensor = prepared.build.manifest.tensors[0]
        executor.load_tensor(tensor.name, np.zeros(tensor.file_bytes, np.uint8))


@pytest.mark.parametrize("resident", [True, False])
def test_an_image_that_is_cancelled_at_any_step_does_not_affect_the_next(prepared, pixels, executors, resident):
    small = pixels[:64, :96]
    expected = VisionEncoder(prepared, resident=False).encode_at_once(small)
    all_steps = len(list(VisionEncoder(prepared, resident=False).encode_pixels(pixels)))
    # Each tensor is a step, and so is each of three chunks in each of five stages.
    assert all_steps == len(prepared.build.manifest.tensors) + 3 * 5
    for steps in range(1, all_steps, 5):
        with closing(VisionEncoder(prepared, resident=resident)) as encoder:
            with closing(encoder.encode_pixels(pixels)) as cancelled:
                list(islice(cancelled, steps))
            assert executors[-1].is_open == resident
            assert np.array_equal(encoder.encode_at_once(small), expected)


@pytest.mark.parametrize("size", [(0, 32), (32, 40), (16 * 33, 16 * 32)])
def test_an_image_of_the_wrong_size_is_refused_before_any_allocation(prepared, executors, size):
    with pytest.raises(LuceError, match="up to 1024 whole patches of 16 pixels"):
        VisionEncoder(prepared).encode_at_once(np.zeros((*size, 3), np.uint8))
    assert executors == []


def test_a_step_ends_before_a_piece_that_would_make_it_too_long(monkeypatch):
    now, ends = [0], []

    def work():
        for duration in (3, 3, 3, 1, 1, 12, 4, 4):
            now[0] += duration
            yield

    monkeypatch.setattr(runtime, "perf_counter", lambda: now[0])
    for pauses, _ in zip(count(), in_steps(work(), 10), strict=False):
        ends.append(now[0] - 100 * pauses)
        now[0] += 100  # The scheduler's own time does not count.
    assert ends == [9, 23, 31]


@pytest.mark.parametrize("max_size", [29, 64, 256, 2048])
def test_chunks_cover_the_image_in_as_few_passes_as_possible(max_size):
    for patches in (*range(1, 300), 2520, 4095, 4097, 16384):
        chunks = even_chunks(patches, max_size)
        assert [patch for chunk in chunks for patch in chunk] == list(range(patches))
        assert max(map(len, chunks)) <= max_size and len(chunks) == -(-patches // max_size)
    assert list(map(len, even_chunks(2520, 2048))) == [1280, 1240]


def test_the_27bs_encoder_streams_through_under_300_mib_of_an_rtx_3090():
    config = load_config(["model=qwen3.8-27b", "hardware=rtx3090", "model.projector=synthetic"])
    projector = projector_header(config.model)
    memory = encoder_memory(projector, header_for(config.model), config)
    assert memory.streamed < 300 * MIB < projector.nbytes < memory.resident


def test_a_quantized_projector_gets_a_copy_in_f16_and_any_other_is_used_as_it_is(tmp_path):
    file = random_projector(tmp_path, replace(TINY_QWEN, hidden_size=64), matrix_type=GGMLQuantizationType.Q8_0)
    copy, name = dequantized_projector(file), "v.blk.0.attn_qkv.weight"
    stored, converted = file.header.tensors[name], copy.header.tensors[name]
    assert (stored.type.name, converted.type.name) == ("Q8_0", "F16")
    assert np.array_equal(WeightReader(file).floats(stored).astype(np.float16), WeightReader(copy).floats(converted))
    assert dequantized_projector(copy) is copy


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"ffn": 70}, "a width of 70"), ({"heads": 4}, "heads of 36"), ({"heads": 1}, "heads of 144")],
)
def test_shapes_that_no_kernel_takes_are_refused(changes, cause):
    network = vision_network(header_of_shapes(replace(TINY_QWEN, **changes), 64))
    with pytest.raises(LuceError, match=cause):
        generate_encoder(network, load_config(["hardware=rtx3090"]))
