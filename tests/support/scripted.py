"""The real server with published chat templates, over a fake engine that generates the tokens a test scripts."""

import asyncio
import json
import socket
import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import httpx
from gguf import TokenType

from luce.bench.host import host_for
from luce.build.builder import Build
from luce.codegen.manifest import Limits, Manifest, Sizes
from luce.conf.schema import Config
from luce.engine.ipc.messages import Report
from luce.engine.ipc.process import EngineDown
from luce.engine.scheduling.requests import Finish, Logprobs, Update
from luce.engine.startup.loading import Prepared
from luce.errors import LuceError
from luce.models.text.chat import ChatTemplate
from luce.models.text.dummy import CHAT_TEMPLATE, dummy_tokenizer_metadata
from luce.pipeline import plan_memory
from luce.serve.http.admission import Service
from luce.serve.http.server import Server
from luce.serve.model import Model
from luce.serve.monitoring.props import fixed_props
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.served import ServedModel
from support.chat_formats import CHAT_FORMATS, PHI4_MINI_LIKE
from support.oracles import llama_source
from support.server import eventually
from support.tiny import tiny_header

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
GEMMA_TAGS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<turn|>"]
LLAMA_CONTROL_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"]
FIM_TOKENS = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
PYTHON_TAG = "<|python_tag|>"
END_OF_TURN = 258
# This template behaves as SmolLM3's does. It lists tools but ignores `tool_calls` and `reasoning_content`, it prints
# the date, and a flag in the system message overrides `enable_thinking`.
SMOLLM3_LIKE = r"""
{%- set system = messages[0].content if messages[0].role == "system" else "" %}
{%- set thinks = "/think" in system or (enable_thinking and "/no_think" not in system) %}
{%- set header = "<|im_start|>assistant\n" ~ ("" if thinks else "<think>\n\n</think>\n") %}
{{- "<|im_start|>system\n" ~ strftime_now("%Y") ~ " " ~ system }}
{%- for tool in tools or xml_tools %}
    {{- "\n" ~ tool ~ '\nCall it as <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>' }}
{%- endfor %}
{{- "<|im_end|>\n" }}
{%- for message in messages %}
    {%- if message.role == "assistant" %}
        {{- header }}{% generation %}{{ message.content ~ "<|im_end|>\n" }}{% endgeneration %}
    {%- elif message.role != "system" %}
        {{- "<|im_start|>user\n" ~ message.content ~ "<|im_end|>\n" }}
    {%- endif %}
{%- endfor %}
{{- header if add_generation_prompt }}"""
# As Qwen3.8's template does, this names the effort at the top of the prompt, and rejects one that it does not know.
THREE_EFFORTS = """
{%- set effort = reasoning_effort | default("xhigh") %}
{%- if enable_thinking %}
    {{- "Effort: " ~ effort ~ "." if effort in ["low", "medium", "xhigh"] else raise_exception("unknown effort") }}
{%- endif %}"""
MANIFEST = Manifest(
    backend="cpu",
    arch="portable",
    vocab=608,
    trained_context=2**20,
    limits=Limits(rows=128, outputs=8, tree_rows=8, page_tokens=64),
    sizes=Sizes(weights=3 * 2**30, scratch=2**20, kv_page=2**10, state_slot=0),
    tensors=(),
    kernels=(),
)


@cache
def template(name):
    """The "preserving" template is Qwen3.5's with Qwen3.6's `preserve_thinking`. llama.cpp's source lacks Qwen3.6's."""
    if name in ("plain", "coder"):
        return CHAT_TEMPLATE
    if name == "smollm3-like":
        return SMOLLM3_LIKE
    if name == "smollm3-like-xml-tools":
        return SMOLLM3_LIKE.replace("tools or xml_tools", "xml_tools")
    if name == "gemma-opens-thought":  # as Google's template of July 2026 does after a tool result
        opening = "{{ '<|channel>thought\\n' if enable_thinking and messages[-1].role == 'tool' }}"
        return template("google-gemma-4-31B-it") + opening
    if name == "gemma-without-empty-thought":  # as that of E2B and E4B, with thinking off
        return template("google-gemma-4-31B-it").replace("'<|channel>thought\\n<channel|>'", "''")
    if name == "phi4-mini-like":
        return PHI4_MINI_LIKE
    if name == "three-efforts":
        return THREE_EFFORTS + template("Qwen3.5-4B")
    if name == "preserving":
        return template("Qwen3.5-4B").replace("loop.index0 > ns.", "preserve_thinking or loop.index0 > ns.")
    return (llama_source() / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_metadata_for(template_name, tag_type=TokenType.USER_DEFINED, further_tags=()):
    """Returns the dummy tokenizer's keys, with a token for each of the family's tags."""
    tags = GEMMA_TAGS if "gemma" in template_name else TAGS + ["</assistant>"] * ("Laguna" in template_name)
    tags = FIM_TOKENS if template_name == "coder" else tags
    tags = [*further_tags, *tags]
    is_llama = template_name.startswith("meta-llama")
    if is_llama:
        tags, tag_type = [*LLAMA_CONTROL_TOKENS, PYTHON_TAG], TokenType.CONTROL
    chat_format = CHAT_FORMATS.get(template_name)
    control = chat_format.control.split() if chat_format else []
    metadata = dummy_tokenizer_metadata(608 - len(control + tags))
    has_encoding = chat_format and chat_format.architecture
    metadata["tokenizer.chat_template"] = None if has_encoding else template(template_name)
    metadata["tokenizer.ggml.tokens"] += control + tags
    metadata["tokenizer.ggml.token_type"] += [int(TokenType.CONTROL)] * len(control) + [int(tag_type)] * len(tags)
    if chat_format:
        metadata["tokenizer.ggml.eos_token_id"] = metadata["tokenizer.ggml.tokens"].index(chat_format.stop)
    if is_llama:
        metadata |= {"tokenizer.ggml.bos_token_id": 608 - len(tags), "tokenizer.ggml.add_bos_token": True}
    return metadata


def scripted_model(template_name, config, **options):
    header = replace(tiny_header("llama"), metadata=tokenizer_metadata_for(template_name, **options))
    if (chat_format := CHAT_FORMATS.get(template_name)) and chat_format.architecture:
        header = replace(header, architecture=chat_format.architecture)
    return Model(header, config)


def scored(tokens):
    """Gives each token the negative of its id as its logprob."""
    return [Logprobs(token, -float(token), []) for token in tokens]


class ScriptedEngine:
    """Answers each request with the next of `script`, the last for ever: text, tokens, or a function of the prompt.

    After `delay` seconds it gives `group` tokens every `pause` seconds. It ends the turn, or fails with `failure`.
    """

    restarts, report = 0, Report()

    def __init__(self, tokenizer, config):
        self.tokenizer, self._config = tokenizer, config
        self.reset()

    def reset(self):
        self.script, self.group, self.delay, self.pause, self.failure = deque(["Hello."]), 1, 0, 0, None
        self.requests, self.listeners, self.why_down = [], {}, None
        self.load_seconds, self.load_error = 0, None

    def says(self, *replies):
        self.script = deque(replies)

    @property
    def prompts(self):
        return [self.tokenizer.decode(request.prompt, control=True) for request in self.requests]

    @property
    def plan(self):
        if self.why_down:
            raise EngineDown(self.why_down)
        return plan_memory(MANIFEST, self._config)

    def submit(self, request, listener):
        self.requests.append(request)
        reply = self.script.popleft() if len(self.script) > 1 else self.script[0]
        reply = reply(self.prompts[-1]) if callable(reply) else reply
        tokens = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        key = id(request)
        self.listeners[key] = listener
        updates = iter(self._updates(key, tokens, request))
        asyncio.get_running_loop().call_later(self.delay, self._play, key, updates)
        return key

    async def run(self, on_ready):
        """The load takes `load_seconds`, and then fails if `load_error` is set."""
        await asyncio.sleep(self.load_seconds)
        if self.load_error:
            raise LuceError(self.load_error)
        on_ready(plan_memory(MANIFEST, self._config))
        await asyncio.Event().wait()

    def cancel(self, key):
        self.listeners.pop(key, None)

    def _updates(self, key, tokens, request):
        max_tokens = request.max_tokens
        if ends := [
            index for index, token in enumerate(tokens) if token in request.stop_tokens - self.tokenizer.stop_tokens
        ]:
            return [Update(key, tokens[: ends[0] + 1], Finish.STOP, 10.0, 20.0)]
        finish = Finish.STOP if len(tokens) < max_tokens else Finish.LENGTH
        tokens = tokens if self.failure else [*tokens, END_OF_TURN][:max_tokens]
        starts = range(0, len(tokens), self.group)
        updates = [Update(key, tokens[start : start + self.group], None, 10.0, 20.0) for start in starts]
        if request.logprobs is not None:
            updates = [update._replace(logprobs=scored(update.tokens)) for update in updates]
        if request.prompt_logprobs is not None:
            updates[0] = updates[0]._replace(logprobs=[*scored(request.prompt[1:]), *updates[0].logprobs])
        return [*updates, self.failure] if self.failure else [*updates[:-1], updates[-1]._replace(finish=finish)]

    def _play(self, key, updates):
        if key in self.listeners and (update := next(updates, None)):
            self.listeners[key](update)
            asyncio.get_running_loop().call_later(self.pause, self._play, key, updates)


@dataclass
class Scripted:
    url: str
    http: httpx.Client
    engine: ScriptedEngine
    service: Service
    config: Config
    pool: ModelPool
    # Each model's engine, by its name.
    engines: dict

    @property
    def tokenizer(self):
        return self.service.model.tokenizer

    def use(self, template_name):
        """Installs a new model, whose replay cache is empty."""
        self.service.model = scripted_model(template_name, self.config)
        self.engine.tokenizer = self.tokenizer

    def post(self, route, body, **options):
        return self.http.post(route, content=json.dumps(body), **options)


def scripted_config(name="tiny"):
    config = Config()
    config.model.name, config.model.sampler.temperature, config.model.sampler.top_k = name, 0.6, 20
    config.kv.context = 200_000
    return config


def scripted_member(template_name, config):
    """Returns a model for a pool, and its engine. Its weights take 3 GiB of `hardware.memory_gib`."""
    model = scripted_model(template_name, config)
    engine = ScriptedEngine(model.tokenizer, config)
    prepared = Prepared(config, Build(Path("builds/0a1b2c"), Path("library"), MANIFEST), Path("tiny.gguf"))
    props = fixed_props(prepared, host_for(config.hardware).model_dump(mode="json"), {"model.sampler.top_k"})
    return ServedModel(Service(model, engine, config.serve), props, engine.run, engine.plan), engine


@contextmanager
def scripted_server(template_name="Qwen3.5-4B", config=None, further=()):
    """`further` holds the template's name and the config of each further model. Only the default is loaded."""
    config = config or scripted_config()
    members = [scripted_member(*each) for each in [(template_name, config), *further]]
    pool, engines = ModelPool([served for served, _ in members]), {served.name: engine for served, engine in members}
    servers = []

    async def run(listener):
        await pool.load(pool.default)
        servers.append(Server(pool))
        await servers[0].serve([listener])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=asyncio.run, args=[run(listener)], daemon=True)
        thread.start()
        eventually(lambda: servers and servers[0].started)
        try:
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as http:
                yield Scripted(url, http, engines[config.model.name], pool.default.service, config, pool, engines)
        finally:
            servers[0].should_exit = True
            thread.join()


@cache
def _gemma_template():
    return ChatTemplate(replace(tiny_header("llama"), metadata=tokenizer_metadata_for("google-gemma-4-31B-it")))


def gemma_call(name, **arguments):
    """Writes a call with Gemma's own template."""
    call = {"function": {"name": name, "arguments": arguments}}
    text = _gemma_template().render([{"role": "assistant", "content": "", "tool_calls": [call]}])
    return text[text.index("<|tool_call>") : text.rindex("<|tool_response>")]
