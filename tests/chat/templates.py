"""Chat templates in the styles of the main families, and tiny tokenizers to go with any."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

from tests.published import CHATML, TEXT

HERMES = r"""
{%- if tools %}<|im_start|>system
You may call these, in <tool_call></tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- set last = namespace(query=0) %}
{%- for m in messages if m.role == "user" %}{% set last.query = messages.index(m) %}{% endfor %}
{%- for m in messages %}
{%- if m.role == "tool" %}
{{- "<|im_start|>user\n<tool_response>\n" ~ m.content ~ "\n</tool_response><|im_end|>\n" }}
{%- else %}
{{- "<|im_start|>" ~ m.role ~ "\n" }}
{%- if m.reasoning_content and loop.index0 > last.query %}
{{- "<think>\n" ~ m.reasoning_content ~ "\n</think>\n\n" }}
{%- endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}
{{- ("\n" if m.content or not loop.first else "") ~ "<tool_call>\n" }}
{{- call.function | tojson ~ "\n</tool_call>" }}
{%- endfor %}
{{- "<|im_end|>\n" }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
{{- "<|im_start|>assistant\n" ~ ("<think>\n\n</think>\n\n" if enable_thinking is false else "") }}
{%- endif %}"""

HEADERS = r"""
{%- macro turn(role, text, end="<|eot_id|>") %}
{{- "<|start_header_id|>" ~ role ~ "<|end_header_id|>\n\n" ~ text | trim ~ end }}
{%- endmacro %}
{{- bos_token ~ (turn("system", tools | tojson(indent=2)) if tools else "") }}
{%- for m in messages %}
{%- if m.tool_calls %}
{{- raise_exception("one call only") if m.tool_calls | length > 1 else "" }}
{%- set f = m.tool_calls[0].function %}
{{- turn("assistant", {"name": f.name, "parameters": f.arguments} | tojson, "<|eom_id|>") }}
{%- elif m.role == "tool" %}{{ turn("ipython", m.content | tojson) }}
{%- else %}{{ turn(m.role, m.content) }}
{%- endif %}
{%- endfor %}
{{- turn("assistant", "", "") if add_generation_prompt else "" }}"""

INSTRUCT = r"""
{{- bos_token ~ ("[AVAILABLE_TOOLS] " ~ tools | tojson ~ "[/AVAILABLE_TOOLS]" if tools else "") }}
{%- for m in messages %}
{%- if m.role == "system" %}{{ raise_exception("no system role") }}
{%- elif m.role == "user" %}{{ "[INST] " ~ m.content ~ "[/INST]" }}
{%- elif m.role == "tool" %}
{{- "[TOOL_RESULTS] " ~ {"content": m.content, "call_id": m.tool_call_id} | tojson }}
{{- "[/TOOL_RESULTS]" }}
{%- elif m.tool_calls %}
{{- "[TOOL_CALLS] [" }}
{%- for call in m.tool_calls %}
{{- raise_exception("an id is nine characters") if call.id | length != 9 else "" }}
{{- dict(call.function, id=call.id) | tojson ~ ("]" if loop.last else ", ") }}
{%- endfor %}
{{- eos_token }}
{%- else %}{{ " " ~ m.content | trim ~ eos_token }}
{%- endif %}
{%- endfor %}"""

ROLES = r"""
{%- macro turn(role, text) %}
{{- "<|start_of_role|>" ~ role ~ "<|end_of_role|>" ~ text ~ "<|end_of_text|>\n" }}
{%- endmacro %}
{{- turn("tools", "Answer <|tool_call|> and a list: " ~ tools | tojson) if tools else "" }}
{%- for m in messages %}{{ turn(m.role, m.content) }}{% endfor %}
{{- "<|start_of_role|>assistant<|end_of_role|>" if add_generation_prompt else "" }}"""

ALTERNATING = r"""
{{- bos_token }}
{%- for m in messages %}
{{- raise_exception("roles must alternate") if m.role != loop.cycle("user", "assistant") else "" }}
{{- "<start_of_turn>" ~ loop.cycle("user", "model") ~ "\n" ~ m.content | trim ~ "<end_of_turn>\n" }}
{%- endfor %}
{{- "<start_of_turn>model\n" if add_generation_prompt else "" }}"""

FORGETFUL = r"""
{%- for m in messages %}
{{- "<|" ~ m.role ~ "|>" ~ m.content.split("</think>")[-1] }}
{{- eos_token if m.role == "assistant" else "" }}
{%- endfor %}
{{- "<|assistant|><think>\n" if add_generation_prompt else "" }}"""

STYLES = {
    "chatml": CHATML,
    "hermes": HERMES,
    "headers": HEADERS,
    "instruct": INSTRUCT,
    "roles": ROLES,
    "alternating": ALTERNATING,
    "forgetful": FORGETFUL,
    "none": None,
}

_SPECIAL = re.compile(
    r"<[|｜][\w▁/\"]*[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"
)
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_STOPS = ["<|eom_id|>", "<|return|>", "<|call|>", "<|observation|>", "<|tool_response>", "<|eot|>"]
_STOPS += ["<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>"]


# Its files are read, since importing it takes seconds.
TRL = Path(importlib.util.find_spec("trl").origin).parent


def shipped(name):
    """A published model's template, as the installed `trl` holds it."""
    return (TRL / "chat_templates" / f"{name}.jinja").read_text()


def shipped_response_template(name):
    source = (TRL / "chat_template_utils.py").read_text()
    return ast.literal_eval(re.search(rf"^{name}_template = (.*?^}})", source, re.M | re.S)[1])


@functools.cache
def _trained(sentencepiece: bool) -> str:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(byte_fallback=sentencepiece))
    if sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always")
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False, **options)
    tokenizer.train_from_iterator([TEXT], trainer)
    return re.sub(r'"added_tokens":\[.*?\]', '"added_tokens":[]', tokenizer.to_str())


def tokenizer_for(template, sentencepiece=False, **settings):
    """With the template's tags as tokens, as its model has them."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    backend, source = Tokenizer.from_str(_trained(sentencepiece)), template or ""
    roles = ["<|user|>", "<|system|>", "<|assistant|>"]
    backend.add_special_tokens(sorted({"<s>", "</s>", *roles, *_SPECIAL.findall(source)}))
    backend.add_tokens([tag for tag in _TAGS if tag in source])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        **settings,
    )


def renderer_for(template, sentencepiece=False, **settings):
    from k3.chat.published import TransformersTokenizer
    from k3.chat.template import TemplateRenderer

    tokenizer = tokenizer_for(template, sentencepiece, **settings)
    added = tokenizer.get_added_vocab()
    stops = [added[stop] for stop in _STOPS if stop in added]
    return TemplateRenderer(TransformersTokenizer(tokenizer), stops)
