"""Prints the Python exports, the commands and the settings of the Batchyard on `PYTHONPATH`, as JSON.

It runs as a script in a process of its own, so that it can describe a release as well as this checkout. Its
arguments are the modules of the entry points of `batchyard` and `batchyard-operator`.
"""

import dataclasses
import importlib
import inspect
import json
import sys
import typing

import typer.main
from pydantic_settings import BaseSettings

import batchyard


def describe_exports():
    facts = {}
    for name in batchyard.__all__:
        exported = getattr(batchyard, name)
        facts[name] = True
        for base in getattr(exported, "__mro__", ())[1:]:
            if base.__module__ == "builtins" or base.__name__ in batchyard.__all__:
                facts[f"{name} extends {base.__name__}"] = True
        if dataclasses.is_dataclass(exported):
            facts |= {f"{name}.{field.name}": True for field in dataclasses.fields(exported)}
        if not (inspect.isclass(exported) and issubclass(exported, Exception)):
            facts |= describe_members(name, exported)
    return facts


def describe_members(owner, exported):
    facts = {}
    for name, member in inspect.getmembers(exported):
        if (name.startswith("_") and name != "__init__") or inspect.isbuiltin(member):
            continue
        if inspect.isfunction(member):
            for position, parameter in enumerate(inspect.signature(member).parameters.values()):
                path = f"{owner}.{name}({parameter.name})"
                facts[f"{path} position"] = position
                if parameter.default is not parameter.empty:
                    facts[f"{path} default"] = repr(parameter.default)
        elif not callable(member):
            facts[f"{owner}.{name} default"] = repr(member)
    return facts


def describe_commands(app):
    facts = {}
    for name, command in typer.main.get_command(app).commands.items():
        facts[name] = True
        for position, parameter in enumerate(command.params):
            is_argument = parameter.param_type_name == "argument"
            for spelling in [f"argument {position}"] if is_argument else parameter.opts:
                facts |= describe_parameter(f"{name} {spelling}", parameter)
    return facts


def describe_parameter(path, parameter):
    details = {
        "is optional": not parameter.required,
        "is a switch": getattr(parameter, "is_flag", False),
        "takes several": parameter.multiple or parameter.nargs == -1,
        "default": parameter.default,
        "variable": parameter.envvar,
        "minimum": parameter.min,
        "maximum": parameter.max,
    }
    if typing.get_origin(annotation := parameter.type_descriptor.annotation) is typing.Literal:
        details |= {f"may be {choice}": True for choice in typing.get_args(annotation)}
    return {path: True} | {f"{path} {name}": value for name, value in details.items() if value}


def describe_settings(parent=BaseSettings):
    """Return the JSON Schema of every class of settings, under the prefix of its variables."""
    found = []
    for each in parent.__subclasses__():
        if each.__module__.startswith("batchyard"):
            found.append([each.model_config["env_prefix"], each.model_json_schema()])
        found += describe_settings(each)
    return found


if __name__ == "__main__":
    cli, _ = map(importlib.import_module, sys.argv[1:])
    description = {
        "exports": describe_exports(),
        "commands": describe_commands(cli.app),
        "settings": describe_settings(),
    }
    json.dump(description, sys.stdout)
