"""A model's own tokenizer and chat template."""

import json
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2.meta
import jinja2.sandbox
from tokenizers import Tokenizer

from headrace.agent_config import Model
from headrace.chat import Message, ToolSchema
from headrace.errors import InputError, one_line
from headrace.llm import folder, tool_calls

_SEAM = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use
_PROBE = "probe"


class ChatFormat:
    """Only the template can bring in a special token. One that is spelled in a message stays text.

    For that, `render` puts a seam inside each such spelling, and `encode` takes the two sides apart.
    """

    def __init__(self, model: Model) -> None:
        path = folder.locate(model)
        try:
            self._tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
        except Exception as error:
            raise InputError(f"model.id: cannot read {path / 'tokenizer.json'}: {one_line(error)}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        spellings = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        self._spelling = re.compile(spellings or "(?!)")

        settings = folder.read_json(path / "tokenizer_config.json", required=False)
        named = folder.read_json(path / "special_tokens_map.json", required=False) | settings
        tokens = {name: _content(value) for name, value in named.items() if name.endswith("_token") and value}
        self._variables = tokens | model.template_kwargs
        source = _template_source(path, settings)
        self._template, variables = _compile(source)
        self._knows_tools = "tools" in variables
        self._thinks = "</think>" in source
        self.bare_calls = self._knows_tools and tool_calls.OPENING not in source
        """Whether a call is a reply of JSON alone."""

        self.stops = self._stops(path, tokens.get("eos_token"))
        """The tokens that end a reply."""
        self._stop_spellings = [self._tokenizer.id_to_token(stop) or _SEAM for stop in self.stops]
        self._anchor = next(iter(self._special), "")

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), prompt: bool = True) -> str:
        """With `prompt`, up to where the model's reply begins. Raises `InputError` if the template objects."""
        try:
            messages, tools = self._sealed([list(map(tool_calls.with_objects, messages)), list(tools)])
            if not self._knows_tools:
                messages = tool_calls.spelled_out(messages, tools)
            return self._template.render(
                self._variables, messages=messages, tools=tools or None, add_generation_prompt=prompt
            )
        except Exception as error:
            raise InputError(f"the model's chat template refused the messages: {one_line(error)[:300]}") from None

    def seal(self, text: str) -> str:
        """The text as `render` shows it."""
        return self._spelling.sub(lambda found: found[0][0] + _SEAM + found[0][1:], text)

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """The tokens of what `render` gave, or with `continues` of a later part of it."""
        tokens: list[int] = []
        for index, piece in enumerate(text.split(_SEAM)):
            # Some tokenizers put a space before the start of a text, so a piece from its middle follows an anchor.
            anchor = self._anchor if index or continues else ""
            tokens += self._tokenizer.encode(anchor + piece, add_special_tokens=False).ids[bool(anchor) :]
        return tokens

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not special))

    def without_reasoning(self, prompt: str, said: str) -> tuple[str, str]:
        """What a reply says after any reasoning, and that reasoning. The prompt may have opened it."""
        if not self._thinks:
            return said, ""
        text = said.lstrip()
        if not ("<think>".startswith(text[:7]) or prompt[-20:].rstrip().endswith("<think>")):
            return said, ""
        reasoning, _, rest = text.removeprefix("<think>").partition("</think>")
        return rest.lstrip(), reasoning.strip()

    def without_stop(self, text: str) -> str:
        """Without the stop token that it starts with, if any."""
        return text.removeprefix(next((stop for stop in self._stop_spellings if text.startswith(stop)), ""))

    @property
    def vocabulary(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def _sealed(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.seal(value)
        if isinstance(value, dict):
            return {self.seal(name): self._sealed(inner) for name, inner in value.items()}
        return list(map(self._sealed, value)) if isinstance(value, list) else value

    def _stops(self, path: Path, end_of_text: str | None) -> list[int]:
        """Each file may name others, and none need name the one with which the template ends a reply."""
        talk = self.render([{"role": role, "content": _PROBE} for role in ("user", "assistant")], prompt=False)
        after_reply = self._spelling.search(talk, talk.rfind(_PROBE))
        stops = [self._special.get(spelling or "") for spelling in (end_of_text, after_reply and after_reply[0])]
        for name in "config.json", "generation_config.json":
            given = folder.read_json(path / name, required=False).get("eos_token_id")
            stops += given if isinstance(given, list) else [given]
        if not (found := sorted({stop for stop in stops if stop is not None})):
            raise InputError("model.id: its files name no token that ends a reply")
        return found


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _template_source(path: Path, settings: dict[str, Any]) -> str:
    if (file := path / "chat_template.jinja").exists():
        return file.read_text("utf-8-sig")
    source = (settings | folder.read_json(path / "chat_template.json", required=False)).get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        raise InputError(f"model.id: {path} has no chat template: choose an instruction model, or add {file.name}")
    return str(source)


def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    """The template, in the dialect that Hugging Face's are written in, and the variables that it reads."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(
        value, ensure_ascii=ensure_ascii, **more
    )
    jinja.globals |= {"raise_exception": raise_exception, "strftime_now": time.strftime}
    # Some mark the model's own words, which we know without that.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", source)
    try:
        return jinja.from_string(source), jinja2.meta.find_undeclared_variables(jinja.parse(source))
    except jinja2.TemplateError as error:
        raise InputError(f"model.id: its chat template is malformed: {one_line(error)}") from None
