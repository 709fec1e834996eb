"""The data and the user's source code that an object holds, as far as they can be reached from it."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import joblib
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

_UNREADABLE = "<unreadable>"
_CONTAINERS = (gym.Space, gym.envs.registration.EnvSpec, th.nn.Module, SimpleNamespace)


class Contents:
    """Reads objects into plain data. Envs' attributes, globals, files and functions are named ``parts``."""

    def __init__(self) -> None:
        self.parts: dict[str, list] = {}
        #: The user's parts that hold something like a connection or a handle.
        self.unreadable: set[str] = set()
        self._seen: dict[int, Any] = {}

    def add(self, name: str, value: Any, is_users: bool = True) -> None:
        self.parts.setdefault(name, []).append(data := self.read(value))
        if is_users and _UNREADABLE in str(data):
            self.unreadable.add(name)

    def read(self, value: Any) -> Any:
        if isinstance(value, str | os.PathLike) and os.path.isfile(value) and os.path.getsize(value):
            self.add(f"the file {os.path.basename(value)}", np.asarray(np.memmap(value, mode="r")))
        if value is None or isinstance(value, int | float | str | np.generic):
            return repr(value)
        if isinstance(value, tuple):  # whether equal tuples are one object is up to Python
            return [*map(self.read, value)]
        is_new, self._seen[id(value)] = id(value) not in self._seen, value
        if isinstance(value, type | FunctionType | ModuleType):
            if is_new and _is_users(value):
                self._read_code(value)
            return value.__name__
        try:
            return self._read_object(value) if is_new else "as before"
        except Exception:  # pickling can raise anything
            return _UNREADABLE

    def _read_object(self, value: Any) -> Any:
        # Names often have the order of a set, which differs between processes. The trial sees if it matters.
        is_names = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if is_names or isinstance(value, set | frozenset):
            return sorted(map(self.read, value), key=str)
        if isinstance(value, list | partial | MethodType):
            return [*map(self.read, value if isinstance(value, list) else value.__reduce__())]
        if isinstance(value, Mapping):  # a space gets its generator when it is first sampled
            return {str(self.read(k)): self.read(v) for k, v in value.items() if k != "_np_random"}
        if isinstance(value, gym.Env | VecEnv):
            for name, item in vars(value).items():
                self.add(f"{type(value).__name__}.{name}", item, _is_users(type(value)))
            return self.read(type(value))
        if isinstance(value, property | cached_property):
            return self.read(value.fget if isinstance(value, property) else value.func)
        if hasattr(value, "__wrapped__"):  # a static or class method, or a cached function
            return self.read(value.__wrapped__)
        if isinstance(value, _CONTAINERS) or (_is_users(type(value)) and hasattr(value, "__dict__")):
            return [self.read(type(value)), self.read(vars(value))]
        return joblib.hash(value.numpy(force=True) if isinstance(value, th.Tensor) else value)

    def _read_code(self, value: Any) -> None:
        if isinstance(value, type):
            self.read(value.__bases__)
            for name, member in vars(value).items():
                if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                    self.add(f"{value.__name__}.{name}", member)
        elif isinstance(value, FunctionType):
            source, code = _source(value), value.__code__
            constants = [item for item in code.co_consts if isinstance(item, str | int | float)]
            self.add(f"{code.co_name}()", (source, *constants, value.__defaults__, value.__kwdefaults__))
            scope = value.__globals__ | dict(inspect.getclosurevars(value).nonlocals)
            for path in sorted(set(re.findall(r"(?<![\w.])\w[\w.]*", source))):
                name, *rest = path.split(".")
                found = None if name in code.co_varnames + code.co_cellvars else scope.get(name)
                while isinstance(found, ModuleType) and _is_users(found) and rest:
                    found = getattr(found, name := rest.pop(0), None)
                if found is not None:
                    self.add(name, found)


def _is_users(value: type | FunctionType | ModuleType) -> bool:
    """Whether it is neither Python's nor an installed package's."""
    name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    installed = re.search("(site|dist)-packages", str(getattr(sys.modules.get(name), "__file__", "")))
    return not installed and name.partition(".")[0] not in {*sys.stdlib_module_names, "sb3_double_dueling"}


def _source(function: FunctionType) -> str:
    """Its source without comments or layout. For one that was typed at a prompt, the names that it uses."""
    code = function.__code__
    with suppress(OSError, SyntaxError):
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
        found = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda))
        starts = {node: (getattr(node, "decorator_list", []) or [node])[0].lineno for node in found}
        return " ".join(ast.unparse(node) for node in starts if starts[node] == code.co_firstlineno)
    return " ".join(code.co_names + code.co_freevars)
