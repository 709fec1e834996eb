"""Read hyperparameter files and values as people write them, without ``eval``."""

import ast
import re
from pathlib import Path
from typing import Any

import yaml

from sb3_double_dueling.config.names import import_object

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 100_000
_CALLABLE_NAMES = ("dict", "ConstantSchedule", "LinearSchedule", "ExponentialSchedule")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        # PyYAML would silently keep the last of two equal keys.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # After a `<<` merge, later keys override earlier ones on purpose.
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


# YAML 1.1 reads 1e-4, 2.5e5 and None as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^None$"), ["N"])
# A date stays as it was written, since a run's settings are kept as JSON.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)  # type: ignore[type-var]


def _load(document: str | bytes, where: str) -> Any:
    try:
        content = yaml.load(document, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = re.sub(r'in "<\w+ string>",', "at", " ".join(str(error).split()))
        raise ValueError(f"{where} is not valid YAML: {problem}") from error
    # Aliases let a few lines stand for billions of values, or for a list that holds itself.
    values = [content]
    for value in values:
        if isinstance(value, (dict, list)):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > MAX_VALUES:
            raise ValueError(f"{where} holds more than {MAX_VALUES:,} values.")
    return content


def read_file(path: Path) -> dict:
    """The mapping in a YAML file."""
    with path.open("rb") as file:
        document = file.read(MAX_FILE_BYTES + 1)
    if len(document) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a hyperparameter file.")
    content = _load(document, str(path))
    if not isinstance(content, dict) or not content:
        raise ValueError(f"{path} should hold `key: value` lines, either alone or under an env id.")
    return content


def read_value(text: str) -> Any:
    """A value typed on the command line, read as it would be in a file."""
    # YAML would take "#ff0000" for a comment, and so for no value.
    return text if text.startswith("#") else _load(text, repr(text))


def read_values(text: str) -> list:
    """Values separated by commas, like ``0.9,0.99`` or ``[64],[64,64]``."""
    return _load(f"[{text}]", repr(text))


def unquoted(value: Any) -> Any:
    """A number that was written in quotes, as a number. Anything else stays as it is."""
    if isinstance(value, str) and re.fullmatch(r"-?[1-9]\d*|0|-?\d+\.\d+|\d[\d.]*[eE][-+]?\d+", value):
        return read_value(value)
    return value


def evaluate(text: str) -> Any:
    """The value of text like ``dict(net_arch=[64], activation_fn=nn.Tanh)``.

    It may hold literals, lists, dicts and the names of classes, and call only ``dict`` and the schedules.
    """
    try:
        # Pasted text often has no-break spaces, which Python refuses.
        return _evaluate(ast.parse(re.sub(r"\s", " ", text).strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read {text!r}: {getattr(error, 'msg', error)}") from error


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.List(items):
            return [_evaluate(item) for item in items]
        case ast.Tuple(items):
            return tuple(_evaluate(item) for item in items)
        case ast.Dict(keys, values) if None not in keys:
            return {_evaluate(k): _evaluate(v) for k, v in zip(keys, values, strict=True) if k}
        case ast.Call(ast.Name(name), args, keywords) if name in _CALLABLE_NAMES and all(
            k.arg for k in keywords
        ):
            function = dict if name == "dict" else import_object(name)
            return function(*map(_evaluate, args), **{str(k.arg): _evaluate(k.value) for k in keywords})
        case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", ast.unparse(node)):
            found = import_object(ast.unparse(node))
            if not isinstance(found, type):
                raise ValueError(f"{ast.unparse(node)} is not a class.")
            return found
        case ast.Constant() | ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant()):
            return ast.literal_eval(node)
    raise ValueError(
        f"`{ast.unparse(node)}` would have to be run. Write its value out: only literals, class names "
        f"and calls of {', '.join(_CALLABLE_NAMES)} are read."
    )
