"""The formats that luce can parse. A chat template gets the first that fits it: see serve/chat/capabilities.py."""

from luce.serve.parsing.dsml_calls import DSML_V4_CALLS, DSML_V41_CALLS
from luce.serve.parsing.gemma_calls import GEMMA_CALLS
from luce.serve.parsing.json_calls import JSON_CALLS, LLAMA_CALLS
from luce.serve.parsing.list_calls import (
    FIREFUNCTION_CALLS,
    GRANITE3_CALLS,
    MISTRAL_LIST_CALLS,
    NEMOTRON2_CALLS,
    PHI4_CALLS,
)
from luce.serve.parsing.message_calls import GLIMMER_CALLS, HARMONY_CALLS
from luce.serve.parsing.mistral_calls import MISTRAL_CALLS, MISTRAL_ID_CALLS
from luce.serve.parsing.python_calls import PYTHON_CALLS
from luce.serve.parsing.reasoning import GLIMMER, HARMONY, MISTRAL_THINK, THINK_TAGS, THOUGHT_CHANNEL
from luce.serve.parsing.xml_calls import GLM_CALLS, LAGUNA_CALLS, XML_CALLS

CALL_FORMATS = (
    XML_CALLS,
    JSON_CALLS,
    LAGUNA_CALLS,
    GLM_CALLS,
    GEMMA_CALLS,
    HARMONY_CALLS,
    GLIMMER_CALLS,
    MISTRAL_CALLS,
    MISTRAL_ID_CALLS,
    MISTRAL_LIST_CALLS,
    NEMOTRON2_CALLS,
    PHI4_CALLS,
    GRANITE3_CALLS,
    FIREFUNCTION_CALLS,
    PYTHON_CALLS,
    DSML_V4_CALLS,
    DSML_V41_CALLS,
    LLAMA_CALLS,
)
REASONING_FORMATS = (HARMONY, GLIMMER, THINK_TAGS, THOUGHT_CHANNEL, MISTRAL_THINK)
