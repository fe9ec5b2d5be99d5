"""Images in the scheduler and the prefix cache, for a decoder with M-RoPE and for one with bidirectional images."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from luce.conf.schema.serve import PrefixCacheConfig
from luce.engine.images.tokens import image_token
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.prefixes.files import DiskStore
from luce.engine.prefixes.tree import Node, find
from luce.engine.runtime.runner import Runner, Sampling
from luce.engine.scheduling.auxiliary import AuxiliaryJob, AuxiliaryQueue
from luce.engine.scheduling.requests import Finish, Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.speculation.ngram_index import Index
from luce.models.families import network_of
from luce.models.reference import Reference
from luce.models.reference.images import GivenImage
from support.engine import tiny_build
from support.image_requests import PLACEHOLDER, RandomEncoder, image_request, replies, tiny_decoder
from support.speculation import answers, tokens_of
from support.targets import CPU

CAT, DOG, OWL = ("cat", 5, 9), ("dog", 5, 9), ("owl", 10, 7)


def text(count):
    return random.Random(count).choices(range(10, 280), k=count)


def request(*parts, **fields):
    return image_request(*parts, logprobs=1, **fields)


class Engine:
    def __init__(self, build, weights):
        self.build, self.weights, self._runners = build, weights, []

    def open(self, *, pages=16, folder=None, cache=True, **options):
        """Returns a scheduler on a new runner, and its encoder."""
        self._runners.append(runner := Runner(self.build, self.weights, pages=pages, slots=3))
        settings, files = PrefixCacheConfig(min_tokens=8), folder and DiskStore(folder)
        prefixes, encoder = PrefixCache(runner, settings, "build", files) if cache else None, RandomEncoder()
        return Scheduler(runner, prefixes=prefixes, encoder=encoder, **options), encoder

    def alone(self, request):
        return replies(list(self.open(cache=False)[0].generate(request)))

    def close(self):
        for runner in self._runners:
            runner.close()


@pytest.fixture(scope="module")
def models(weights, tmp_path_factory):
    gemma = tiny_decoder(tmp_path_factory.mktemp("gemma"), "gemma4")
    return {"qwen": (tiny_build(weights), weights), "gemma": (CPU.values[0].build(network_of(gemma.header)), gemma)}


@pytest.fixture(params=["qwen", "gemma"])
def engine(request, models):
    yield (engine := Engine(*models[request.param]))
    engine.close()


only_gemma = pytest.mark.parametrize("engine", ["gemma"], indirect=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_images_cross_the_cut_of_a_split_model(models, name):
    build, weights = models[name]
    in_parts = CPU.values[0].build(network_of(weights.header), "split.devices=cpu,cpu")
    requests = [request(text(30), OWL, text(150), CAT, text(4)), request(text(9))]
    with closing(Engine(build, weights)) as whole, closing(Engine(in_parts, weights)) as split:
        found = answers(split.open(prefill_chunk_tokens=16)[0], requests)
        assert [replies(each) for each in found] == [whole.alone(each) for each in requests]


def test_a_prompt_is_scored_as_the_reference_scores_it(engine):
    scored = request(text(30), CAT, text(2), ("wide", 9, 12), text(9), prompt_logprobs=0, max_tokens=1)
    scheduler, encoder = engine.open()
    (update,) = scheduler.generate(scored)

    tokens, images = list(scored.prompt), []
    for image in scored.images:
        with pytest.raises(StopIteration) as end:
            steps = encoder.encode(image)
            while True:
                next(steps)
        images.append(GivenImage(image.start, image.grid, end.value.value))
        tokens[image.start : image.end] = [-1] * image.tokens
    logits = Reference(network_of(engine.weights.header), engine.weights, images=images).logits(tokens)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    following = [*tokens[1:], *update.tokens]
    assert [each.token for each in update.logprobs] == [PLACEHOLDER if token < 0 else token for token in following]
    expected = [0 if token < 0 else row[token] for row, token in zip(logprobs, following, strict=True)]
    assert [each.logprob for each in update.logprobs] == pytest.approx(expected, abs=0.1)


def test_two_images_of_one_size_share_only_the_text_before_them(engine, tmp_path):
    cat, dog = (request(text(70), image, text(40), snapshots=(70,)) for image in (CAT, DOG))
    # The digests differ in their last bit alone.
    near = bytes([*cat.images[0].digest[:-1], cat.images[0].digest[-1] ^ 1])
    twin = replace(cat, images=(replace(cat.images[0], digest=near),))
    scheduler, _ = engine.open(folder=tmp_path)
    list(scheduler.generate(cat))
    list(scheduler.prefixes.save())
    for each in (scheduler, engine.open(folder=tmp_path)[0]):
        for other in (dog, twin):
            updates = list(each.generate(other))
            assert updates[0].cached == 70
            assert replies(updates) == engine.alone(other) != engine.alone(cat)


def test_a_second_turn_prefills_and_encodes_only_what_is_new_even_after_a_restart(engine, tmp_path):
    first = [text(20), CAT, text(11)]
    scheduler, encoder = engine.open(folder=tmp_path)
    reply = tokens_of(scheduler.generate(request(*first)))
    list(scheduler.prefixes.save())
    second = request(*first, reply, text(5), OWL, text(6))
    for each, used in ((scheduler, encoder), engine.open(folder=tmp_path)):
        used.encoded.clear()
        updates = list(each.generate(second))
        assert (updates[0].cached, used.encoded) == (20 + 45 + 11 + len(reply) - 1, ["owl"])
        assert replies(updates) == engine.alone(second)


@pytest.mark.parametrize("cache", [False, True])
def test_batching_and_preemption_change_no_reply(engine, cache):
    sampling = Sampling(seed=1, temperature=1.0, repetition_penalty=1.3, presence_penalty=0.5)
    requests = [request(text(5), image, text(9), max_tokens=80, sampling=sampling) for image in (CAT, DOG, CAT)]
    scheduler, _ = engine.open(pages=6, cache=cache, prefill_chunk_tokens=16)
    assert list(map(replies, answers(scheduler, requests))) == list(map(engine.alone, requests))
    assert scheduler.preemptions


def test_others_decode_between_all_steps_of_an_images_prefill(engine):
    scheduler, encoder = engine.open(prefill_chunk_tokens=32)
    scheduler.submit(1, Request(text(5), 400))
    for _ in range(300):  # A reply that is still short would overtake the prefill.
        scheduler.step()
    scheduler.submit(2, seeing := request(OWL, text(3), OWL, text(2)))
    scheduler.submit(3, request(OWL, text(4), max_tokens=1))
    steps = []
    while not any(update.key == 2 and update.finish for step in steps for update in step):
        steps.append(scheduler.step())
    decodes = "".join("d" if any(update.key == 1 for update in step) else "-" for step in steps)
    # An encoding has three steps, and each of the three images takes at least two more.
    assert "--" not in decodes and decodes.count("-") >= 3 + 3 * 2
    assert encoder.encoded == ["owl"]
    assert replies([update for step in steps for update in step if update.key == 2]) == engine.alone(seeing)


@only_gemma
def test_a_request_that_is_cancelled_between_layers_frees_its_memory_and_spoils_no_cache(engine):
    scheduler, _ = engine.open(prefill_chunk_tokens=32)
    scheduler.submit(1, Request(text(5), 400))
    scheduler.submit(2, seeing := request(text(20), OWL, text(3)))
    while not scheduler._jobs[2].in_layered_pass:
        scheduler.step()
    scheduler.step(), scheduler.step()
    assert scheduler._jobs[2].in_layered_pass
    scheduler.cancel(2), scheduler.cancel(1)
    assert not scheduler.busy and scheduler._runner.slots.has(3) and scheduler._runner.pages.has(16)
    assert replies(list(scheduler.generate(seeing))) == engine.alone(seeing)


@only_gemma
def test_no_snapshot_or_prefix_ends_inside_a_bidirectional_image(engine):
    scheduler, _ = engine.open()
    list(scheduler.generate(request(text(20), OWL, text(9), snapshots=(64,))))
    other = request(text(20), OWL, text(8))
    updates = list(scheduler.generate(other))
    assert updates[0].cached == 20 and replies(updates) == engine.alone(other)

    tokens, root = [1] * 20 + [image_token(b"owl")] * 70 + [2], Node("build")
    root.child(tokens[:64])
    assert [find(root, tokens, is_recurrent=False, whole_images=whole).length for whole in (False, True)] == [64, 20]


@only_gemma
@pytest.mark.parametrize(
    ("image", "cause"),
    [(("too large", 2, 3), "out of memory"), (("not finite", 2, 3), "not finite"), (("a", 15, 10), "batch.tokens")],
)
def test_an_image_that_fails_ends_only_its_own_request(engine, image, cause, capsys):
    good = request(text(4), CAT, text(2))
    failed, other = answers(engine.open()[0], [request(text(4), image, text(2), keeps_slot=True), good])
    assert [(update.tokens, update.finish) for update in failed] == [([], Finish.IMAGE_FAILED)]
    assert cause in capsys.readouterr().err
    assert replies(other) == engine.alone(good)


def test_images_that_do_not_match_their_prompt_are_refused(engine):
    good, (scheduler, _) = request(text(4), CAT, DOG), engine.open()
    for bad in (replace(good, prompt=good.prompt[:-1]), replace(good, images=good.images[::-1])):
        with pytest.raises(ValueError, match="within its prompt, in order"):
            scheduler.submit(0, bad)
    with pytest.raises(ValueError, match="no encoder"):
        Scheduler(scheduler._runner).submit(0, good)
    assert not scheduler.busy


def test_lookup_never_proposes_an_images_token():
    index = Index([5, 6, 7, *[image_token(b"cat")] * 4, 9, 5, 6], min_match=2)
    assert [node.token for node in index.tree(index.matches(4), nodes=8, width=2, depth=8)] == [7]


def test_auxiliary_jobs_take_turns_by_resource_and_keep_their_order_within_one():
    queue, log = AuxiliaryQueue(), []

    def steps(name):
        log.append(name)
        yield
        return name.upper()

    for resource, name in (("scorer", "a"), ("scorer", "b"), ("encoder", "c")):
        queue.submit(resource, name, AuxiliaryJob(steps(name), log.append))
    while queue.busy:
        queue.step()
    assert "".join(log) == "acACbB"
