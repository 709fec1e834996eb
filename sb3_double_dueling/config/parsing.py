"""Read hyperparameter files and values as people write them, without ``eval``."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from sb3_double_dueling.common.rules import SWITCH
from sb3_double_dueling.common.suggestions import did_you_mean
from sb3_double_dueling.config.names import import_object
from sb3_double_dueling.training.settings import RULES

MAX_FILE_BYTES, MAX_VALUES = 1_000_000, 100_000
_CALLABLE_NAMES = ("dict", "ConstantSchedule", "LinearSchedule", "ExponentialSchedule")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_THOUSANDS = r"[-+]?[1-9]\d{0,2}([.,' ]\d{3})+"
# YAML 1.1 reads 50.000 as 50, 064 as 52, 1:30 as 90, and the country NO as false.
_UNCLEAR = rf"(?i){_THOUSANDS}|[-+]?0[\d_]+|[-+]?\d+(:\d+)+\.?\d*|yes|no|on|off"
_TAG = "tag:yaml.org,2002:"
# It also reads 1e-4 and None as text. A date stays text, since a run's settings are kept as JSON.
_TAGS = {_UNCLEAR: "unclear", r"[-+]?\.?\d[\d_.]*[eE][-+]?\d+": "float", "None": "null", r"\d{4}-.*": "str"}


class _Unclear(str):
    """Text whose meaning depends on the parameter that it is for. :func:`as_meant` decides."""


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        is_text = self.peek_event().tag == f"{_TAG}str"
        node = super().compose_scalar_node(anchor)
        mark: Any = node.start_mark
        if re.fullmatch(r"\d,0\d\d", mark.buffer[max(mark.pointer - 2, 0) : mark.pointer] + node.value):
            raise yaml.MarkedYAMLError(None, None, "write numbers without commas in a list", mark)
        tags = {} if is_text else {"(?i)true|false": "unclear"} if node.style else _TAGS
        node.tag = next((_TAG + tags[form] for form in tags if re.fullmatch(form, node.value)), node.tag)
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


def _load(document: str | bytes, where: str) -> Any:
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
    content = _load(path.read_bytes(), str(path))
    if not isinstance(content, dict) or not content:
        raise ValueError(f"{path} should hold `key: value` lines, either alone or under an env id.")
    return content


def read_value(text: str) -> Any:
    """A value typed on the command line, read as it would be in a file."""
    # YAML would take "#ff0000" for a comment, and so for no value.
    return text if text.startswith("#") else _load(text, repr(text))


def as_meant(name: str, value: Any, types: Any) -> Any:
    """``value`` with its text read as the numbers and switches that it stands for, lists and dicts in place.

    :param types: The names of the types that the parameter takes, as text, or a mapping of such for a dict.
    """
    if type(value) is list:
        value[:] = [as_meant(name, item, types) for item in value]
    elif type(value) is dict:
        inner = types if isinstance(types, Mapping) else {}
        value.update({key: as_meant(key, item, inner.get(key, "")) for key, item in value.items()})
    if not isinstance(value, str):
        return value
    takes = set(re.findall(r"\b(?:bool|int|float|str)\b", types if isinstance(types, str) else ""))
    if takes == {"str"} or not (takes or isinstance(value, _Unclear)):
        return str(value) if isinstance(value, _Unclear) else value
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    # 9.807 is a decimal, and so is 1.000 for gamma. For a count or an env's argument, 1.000 may not be.
    decimal = ("float" in takes and name in RULES) or not (takes == {"int"} or value.endswith("00"))
    grouped = re.fullmatch(_THOUSANDS, value)
    for number in (int, float) if decimal or not grouped else ():
        with suppress(ValueError):
            return number(value)
    if grouped or (takes and "str" not in takes and re.fullmatch(r"[-+\d.,: ]+", value)):
        kind = "a whole number such as 50000" if takes == {"int"} else "a number such as 50000 or 2.5"
        raise ValueError(f"{name} must be {kind}, not {value!r}, which can be read in more than one way.")
    # A parameter that is only False by default, with no annotation, may take text as well.
    is_switch = takes == {"bool"} and ("_empty" not in types or did_you_mean(value, _WORDS))
    return SWITCH.check(name, value) if is_switch else str(value)


def evaluate(text: str) -> Any:
    """The value of text like ``dict(net_arch=[64], activation_fn=nn.Tanh)``.

    It may hold literals, lists, dicts and the names of classes, and call only ``dict`` and the schedules.
    """
    try:
        if unclear := re.search(r"(?<![\w.])([2-9]|[1-9]\d\d?)\.000\b", text):
            raise ValueError(f"{unclear[0]} can be read in more than one way. Write it without the point.")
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
        case ast.Call(ast.Name(name), args, keywords) if name in _CALLABLE_NAMES:
            function = dict if name == "dict" else import_object(name)
            return function(*map(_evaluate, args), **{k.arg: _evaluate(k.value) for k in keywords})  # type: ignore[arg-type]
        case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", ast.unparse(node)):
            if not isinstance(found := import_object(ast.unparse(node)), type):
                raise ValueError(f"{ast.unparse(node)} is not a class.")
            return found
        case ast.Constant(str(text)) if text.lower() in ("true", "false"):
            return _WORDS[text.lower()]
        case ast.Constant() | ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant()):
            return ast.literal_eval(node)
    raise ValueError(
        f"`{ast.unparse(node)}` would have to be run. Write its value out: only literals, class names "
        f"and calls of {', '.join(_CALLABLE_NAMES)} are read."
    )
