"""Read hyperparameter files and values as people write them, without ``eval``."""

import ast
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from sb3_double_dueling.common.rules import SWITCH
from sb3_double_dueling.common.suggestions import did_you_mean
from sb3_double_dueling.config.names import import_object, parameters
from sb3_double_dueling.training.settings import RULES

MAX_FILE_BYTES, MAX_VALUES = 1_000_000, 100_000
_CALLABLE_NAMES = ("dict", "ConstantSchedule", "LinearSchedule", "ExponentialSchedule")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_THOUSANDS = r"[-+]?[1-9]\d{0,2}([.,' ]\d{3})+"
# YAML 1.1 reads 50.000 as 50, 064 as 52, 1:30 as 90, and the country NO as false.
_UNCLEAR = rf"(?i){_THOUSANDS}|[-+]?0[\d_]+|[-+]?\d+(:\d+)+\.?\d*|yes|no|on|off"
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _UNCLEAR: "unclear",
    r"[-+]?\.?\d[\d_.]*[eE][-+]?\d+": "float",  # YAML 1.1 reads 1e-4 as text
    "None": "null",
    r"\d{4}-.*": "str",  # a date, which a run's JSON could not keep
}
_QUOTED_TAGS = {"(?i)true|false": "unclear"}
# A parameter that is only False by default, with no annotation, may take text as well.
_MAYBE_SWITCH = {"bool", "?"}
#: The names of the plain types that a parameter takes, or for a dict of arguments those of each.
Kinds = set[str] | Mapping[str, "Kinds"]


class _Unclear(str):
    """Text whose meaning depends on the parameter that it is for. :func:`as_meant` decides."""


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        is_tagged_text = self.peek_event().tag == f"{_TAG}str"
        node = super().compose_scalar_node(anchor)
        mark: Any = node.start_mark
        # In [1,024] the comma has already ended a number, and 024 is no likely number of its own.
        before = mark.buffer[max(mark.pointer - 2, 0) : mark.pointer]
        if re.fullmatch(r"\d,0\d\d", before + node.value):
            raise yaml.MarkedYAMLError(None, None, "write numbers without commas in a list", mark)
        for form, tag in (_QUOTED_TAGS if node.style else _PLAIN_TAGS).items():
            if not is_tagged_text and re.fullmatch(form, node.value):
                node.tag = _TAG + tag
                break
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: dict[str, yaml.Node] = {}
        for key, _ in node.value:  # PyYAML would silently keep the last of two equal keys
            if key.value != "<<" and seen.setdefault(str(key.value), key) is not key:
                raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        return super().construct_mapping(node, deep=True)  # which refuses a value that holds itself


_Loader.add_constructor(f"{_TAG}unclear", lambda loader, node: _Unclear(node.value))


def _parse_yaml(document: str | bytes, where: str) -> Any:
    try:
        content = yaml.load(document, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = re.sub(r'in "<\w+ string>",', "at", " ".join(str(error).split()))
        raise ValueError(f"{where} is not valid YAML: {problem}") from error
    values = [content]  # aliases let a few lines stand for billions of values
    for value in values:
        values.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
        if len(values) > MAX_VALUES:
            raise ValueError(f"{where} holds more than {MAX_VALUES:,} values.")
    return content


def read_file(path: Path) -> dict:
    """The mapping in a YAML file."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a hyperparameter file.")
    content = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict) or not content:
        raise ValueError(f"{path} should hold `key: value` lines, either alone or under an env id.")
    return content


def read_value(text: str) -> Any:
    """A value typed on the command line, read as it would be in a file."""
    # YAML would take "#ff0000" for a comment, and so for no value.
    return text if text.startswith("#") else _parse_yaml(text, repr(text))


def kinds_of(target: Callable) -> dict[str, Kinds]:
    """What each parameter of a function or class takes, going by its annotation and its default."""
    found: dict[str, Kinds] = {}
    for name, parameter in parameters(target).items():
        text = f"{parameter.annotation} {type(parameter.default).__name__}"
        kinds = set(re.findall(r"\b(?:bool|int|float|str)\b", text))
        is_guess = kinds == {"bool"} and parameter.annotation is parameter.empty
        found[name] = _MAYBE_SWITCH if is_guess else kinds
    return found


def as_meant(name: str, value: Any, kinds: Kinds) -> Any:
    """``value`` with text read as the numbers and switches that it stands for, lists and dicts in place."""
    if type(value) is list:
        value[:] = [as_meant(name, item, kinds) for item in value]
    elif type(value) is dict:
        inner = kinds if isinstance(kinds, Mapping) else {}
        value.update({key: as_meant(key, item, inner.get(key, set())) for key, item in value.items()})
    elif isinstance(value, str):
        takes = kinds if isinstance(kinds, set) else set()
        if takes != {"str"} and (takes or isinstance(value, _Unclear)):
            return _read_scalar(name, str(value), takes)
    return str(value) if isinstance(value, _Unclear) else value


def _read_scalar(name: str, text: str, takes: set[str]) -> bool | int | float | str:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    # 9.807 is a decimal, and so is 1.000 for gamma. For a count or an env's argument, 1.000 may not be.
    is_decimal = ("float" in takes and name in RULES) or not (takes == {"int"} or text.endswith("00"))
    is_grouped = re.fullmatch(_THOUSANDS, text)
    if is_decimal or not is_grouped:
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
    if is_grouped or (takes and "str" not in takes and re.fullmatch(r"[-+\d.,: ]+", text)):
        kind = "a whole number such as 50000" if takes == {"int"} else "a number such as 50000 or 2.5"
        raise ValueError(f"{name} must be {kind}, not {text!r}, which can be read in more than one way.")
    is_switch = takes == {"bool"} or (takes == _MAYBE_SWITCH and did_you_mean(text, _WORDS))
    return SWITCH.check(name, text) if is_switch else text


def evaluate(text: str) -> Any:
    """The value of text like ``dict(net_arch=[64], activation_fn=nn.Tanh)``.

    It may hold literals, lists, dicts and the names of classes, and call only ``dict`` and the schedules.
    """
    try:
        if unclear := re.search(r"(?<![\w.])(?!1\.000,)[1-9]\d{0,2}\.\d00\b", text):
            raise ValueError(f"{unclear[0]} can be read in more than one way. Drop the point, or the zeros.")
        # Pasted text often has no-break spaces, which Python refuses.
        return _evaluate(ast.parse(re.sub(r"\s", " ", text).strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read {text!r}: {getattr(error, 'msg', error)}") from error


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items):
            return (list if isinstance(node, ast.List) else tuple)(map(_evaluate, items))
        case ast.Dict(keys, values) if None not in keys:
            return {_evaluate(k): _evaluate(v) for k, v in zip(keys, values, strict=True) if k}
        case ast.Call(ast.Name(name), args, named) if name in _CALLABLE_NAMES and all(k.arg for k in named):
            function: Any = dict if name == "dict" else import_object(name)
            return function(*map(_evaluate, args), **{str(k.arg): _evaluate(k.value) for k in named})
        case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", ast.unparse(node)):
            if not isinstance(found := import_object(ast.unparse(node)), type):
                raise ValueError(f"{ast.unparse(node)} is not a class.")
            return found
        case ast.Constant(str(text)) if text.lower() in ("true", "false"):
            return _WORDS[text.lower()]
        case ast.Constant() | ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant()):
            return ast.literal_eval(node)
    raise ValueError(
        f"`{ast.unparse(node)}` would have to be run as code. Write its value instead: only literals, class "
        f"names and calls of {', '.join(_CALLABLE_NAMES)} are read."
    )
