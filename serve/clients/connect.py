"""The configuration that points each client at a server: a complete shell script or file, with notes as comments."""

import json
import shlex
from collections.abc import Callable, Mapping

import yaml

from luce.serve.chat.json_text import as_json
from luce.serve.clients.discovery import Endpoint

# The key is never printed: each configuration reads it from this variable.
KEY_VARIABLE = "LUCE_API_KEY"
_SHELL_KEY = f'"${KEY_VARIABLE}"'
# These clients work without tool calls, and send short prompts.
_WITHOUT_TOOLS = ("aider", "open-webui")
# The configuration of these clients holds the context of only one model.
_WITH_ONE_MODEL = ("claude-code", "codex", "hermes", "cline")
# A coding agent's first request alone can take half of this context.
_AGENT_CONTEXT = 32768
_HERMES_CONTEXT = 64000


def _claude_code(server: Endpoint) -> str:
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        # Without this, Claude Code appends `[1m]` to its default model's name, and assumes a window of that size.
        "ANTHROPIC_MODEL": server.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": _output_tokens(server),
    }
    return "# Run these in a shell, then start `claude` from it.\n" + _exports(
        server, variables, "ANTHROPIC_AUTH_TOKEN"
    )


def _codex(server: Endpoint) -> str:
    lines = [
        "# Put this at the top of ~/.codex/config.toml.",
        f"model = {as_json(server.model)}",
        'model_provider = "luce"',
        f"model_context_window = {server.context}",
        f"model_auto_compact_token_limit = {server.context - _output_tokens(server)}",
        'model_providers.luce.name = "luce"',
        f'model_providers.luce.base_url = "{server.url}/v1"',
        'model_providers.luce.wire_api = "responses"',
    ]
    return "\n".join(lines + ([f'model_providers.luce.env_key = "{KEY_VARIABLE}"'] if server.needs_key else []))


def _opencode(server: Endpoint) -> str:
    options = {"baseURL": f"{server.url}/v1"} | ({"apiKey": f"{{env:{KEY_VARIABLE}}}"} if server.needs_key else {})
    models = {
        each.model: {"name": each.model, "limit": {"context": each.context, "output": _output_tokens(each)}}
        | _for_images(each, attachment=True, modalities={"input": ["text", "image"], "output": ["text"]})
        for each in server.all_models
    }
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "luce", "options": options, "models": models}
    config = dict.fromkeys(("model", "small_model"), f"luce/{server.model}") | {"provider": {"luce": provider}}
    return "// Save this as ~/.config/opencode/opencode.jsonc.\n" + json.dumps(config, indent=2)


def _pi(server: Endpoint) -> str:
    provider = {
        "baseUrl": f"{server.url}/v1",
        "api": "openai-completions",
        "apiKey": _key(server, f"${KEY_VARIABLE}"),
        "models": list(map(_pi_model, server.all_models)),
    }
    # Pi's default sizes for compaction add up to more than a context of 32K.
    compaction = {"reserveTokens": _output_tokens(server), "keepRecentTokens": min(20000, server.context // 4)}
    settings = {"defaultProvider": "luce", "defaultModel": server.model, "compaction": compaction}
    notes = (
        f"// Save this as ~/.pi/agent/models.json, and add these to settings.json there:\n// {json.dumps(settings)}\n"
    )
    return notes + json.dumps({"providers": {"luce": provider}}, indent=2)


def _pi_model(server: Endpoint) -> dict[str, object]:
    """OpenClaw describes a model as Pi does."""
    names = {"id": server.model, "name": server.model, "reasoning": server.reasoning is not False}
    limits = {"contextWindow": server.context, "maxTokens": _output_tokens(server)}
    return names | limits | _for_images(server, input=["text", "image"])


def _openclaw(server: Endpoint) -> str:
    provider = {
        "baseUrl": f"{server.url}/v1",
        "api": "openai-completions",
        "apiKey": _key(server, f"${{{KEY_VARIABLE}}}"),
        "timeoutSeconds": 600,  # a long prompt that misses the prefix cache may take minutes to prefill
        "models": list(map(_pi_model, server.all_models)),
    }
    agents = {"defaults": {"model": {"primary": f"luce/{server.model}"}}}
    config = {"agents": agents, "models": {"providers": {"luce": provider}}}
    return "// Save this as ~/.openclaw/openclaw.json, or merge it into that file.\n" + json.dumps(config, indent=2)


def _hermes(server: Endpoint) -> str:
    model = {
        "provider": "custom",
        "default": server.model,
        "base_url": f"{server.url}/v1",
        "api_key": _key(server, f"${{{KEY_VARIABLE}}}"),
        "context_length": server.context,
        "max_tokens": _output_tokens(server),
        **_for_images(server, supports_vision=True),
    }
    return "# Put this in ~/.hermes/config.yaml, in place of its `model` section.\n" + _yaml({"model": model})


def _continue_model(server: Endpoint) -> dict[str, object]:
    return {
        "name": server.model,
        "provider": "openai",
        "model": server.model,
        "apiBase": f"{server.url}/v1",
        "apiKey": _key(server, f"${{{{ secrets.{KEY_VARIABLE} }}}}"),
        "roles": ["chat", "edit", "apply"],
        "capabilities": ["tool_use"] * (server.tool_calls is not False) + ["image_input"] * server.images,
        "defaultCompletionOptions": {"contextLength": server.context, "maxTokens": _output_tokens(server)},
    }


def _continue(server: Endpoint) -> str:
    models = list(map(_continue_model, server.all_models))
    notes = "# Save this as ~/.continue/config.yaml, or add the model to that file.\n"
    if server.needs_key:
        notes += f"# The editor extensions read {KEY_VARIABLE} from ~/.continue/.env.\n"
    return notes + _yaml({"name": "luce", "version": "1.0.0", "schema": "v1", "models": models})


def _aider(server: Endpoint) -> str:
    common = {"input_cost_per_token": 0, "output_cost_per_token": 0, "litellm_provider": "openai", "mode": "chat"}
    metadata = {
        f"openai/{each.model}": {"max_input_tokens": each.context, "max_output_tokens": _output_tokens(each)}
        | common
        | _for_images(each, supports_vision=True)
        for each in server.all_models
    }
    variables = {"AIDER_MODEL": f"openai/{server.model}", "AIDER_OPENAI_API_BASE": f"{server.url}/v1"}
    lines = [
        "# Run these in a shell, then start `aider` from it. aider takes a model's context only from a file.",
        _file_in_variable("AIDER_MODEL_METADATA_FILE", ".aider.luce.json", metadata),
        _exports(server, variables, "AIDER_OPENAI_API_KEY"),
    ]
    return "\n".join(lines)


def _cline(server: Endpoint) -> str:
    provider, url = "openai-compatible", f"{server.url}/v1"
    settings = {"provider": provider, "contextWindow": server.context}
    entry = {"settings": settings, "updatedAt": "2026-01-01T00:00:00.000Z", "tokenSource": "manual"}
    arguments = shlex.join(["--provider", provider, "--baseurl", url, "--modelid", server.model])
    lines = [
        "# Run these in a shell, then start `cline` from it. Cline takes a model's context only from a file.",
        f"# In the editor, choose OpenAI Compatible, and give the same URL, model and context of {server.context}.",
        _file_in_variable(
            "CLINE_PROVIDER_SETTINGS_PATH", ".cline.luce.json", {"version": 1, "providers": {provider: entry}}
        ),
        f"cline auth {arguments} --apikey {_key(server, _SHELL_KEY)}",
    ]
    return "\n".join(lines)


def _open_webui(server: Endpoint) -> str:
    notes = (
        "# Run these in a shell, then `open-webui serve` from it. In Docker, use -e and --network host.\n"
        "# Once Open WebUI has been started, give the same address under Admin Settings > Connections instead.\n"
        f"# The model is {server.model!r}, with a context of {server.context} tokens.\n"
    )
    return notes + _exports(server, {"OPENAI_API_BASE_URL": f"{server.url}/v1"}, "OPENAI_API_KEY")


def _for_images(server: Endpoint, **fields: object) -> dict[str, object]:
    """Most clients silently drop images unless their config says that the model takes them."""
    return fields if server.images else {}


def _output_tokens(server: Endpoint) -> int:
    """Agents compact their history when fewer tokens than this remain, so it must be a small part of the context."""
    return max(1, min(server.max_tokens, server.context // 4))


def _exports(server: Endpoint, variables: Mapping[str, object], key_name: str) -> str:
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    return "\n".join([*lines, f"export {key_name}={_key(server, _SHELL_KEY)}"])


def _key(server: Endpoint, reference: str) -> str:
    """`reference` names KEY_VARIABLE in the client's syntax. Clients require a key even if the server does not."""
    return reference if server.needs_key else "none"


def _file_in_variable(variable: str, name: str, content: object) -> str:
    """Writes a file of luce's own in the home folder, so that the user's own config stays as it is.

    Only its owner can read the file, because Cline adds the key to it.
    """
    text = shlex.quote(json.dumps(content))
    return f'export {variable}="$HOME/{name}"\n(umask 077; printf %s {text} > "${variable}")'


def _yaml(config: object) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True).rstrip()


def warnings_for(client: str, server: Endpoint) -> list[str]:
    warnings = []
    if server.needs_key:
        warnings.append(f"The server needs its key: set {KEY_VARIABLE} to serve.api_key where the client runs.")
    if server.others and client in _WITH_ONE_MODEL:
        others = ", ".join(each.model for each in server.others)
        warnings.append(f"This is for {server.model}. The server also has {others}; choose one with model=NAME.")
    if server.tool_calls is False and client not in _WITHOUT_TOOLS:
        cause = f"{client} needs tool calls, and the chat template of {server.model} has none that luce can parse"
        warnings.append(f"{cause}; serve another model, or set model.chat_template.")
    if client == "hermes" and server.context < _HERMES_CONTEXT:
        warnings.append(f"Hermes refuses a context of under {_HERMES_CONTEXT} tokens; serve with kv.context=65536.")
    elif server.context < _AGENT_CONTEXT and client not in _WITHOUT_TOOLS:
        cause = f"A context of {server.context} tokens is small for an agent"
        warnings.append(f"{cause}; serve with kv.context={_AGENT_CONTEXT}.")
    return warnings


CLIENT_CONFIGS: dict[str, Callable[[Endpoint], str]] = {
    "claude-code": _claude_code,
    "codex": _codex,
    "opencode": _opencode,
    "pi": _pi,
    "openclaw": _openclaw,
    "hermes": _hermes,
    "continue": _continue,
    "cline": _cline,
    "aider": _aider,
    "open-webui": _open_webui,
}
