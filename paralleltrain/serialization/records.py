"""Named tuples and dataclasses: taking them apart, and making them without running their code."""

import contextlib
import dataclasses
import sys
from collections import OrderedDict
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

_MOST_NESTED = 32
# These read a module or a class without asking it, as a lazy module or a metaclass would answer.
_module_vars = vars(ModuleType)["__dict__"].__get__
_class_vars = vars(type)["__dict__"].__get__
_class_mro = vars(type)["__mro__"].__get__
_ABSENT = object()


def record_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a named tuple or dataclass, from which its class can build it again."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return None


def record_attributes(record: Any) -> dict[str, Any]:
    """A dataclass's fields, and what else its constructor has set."""
    names = [field.name for field in dataclasses.fields(record)]
    names += [name for name in getattr(record, "__dict__", ()) if not hasattr(type(record), name)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def restore_record(module: Any, name: Any, is_tuple: Any, fields: Any) -> Any:
    form = type(module) is type(name) is str and type(is_tuple) is bool and type(fields) is dict
    _require(form and all(type(key) is str for key in fields), "a record of a wrong form")
    kind = _find_class(module, name)
    # A finalizer would run on whatever the message had put in the fields.
    if kind is not None and class_member(kind, "__del__") is _ABSENT:
        if issubclass(kind, tuple) and type(names := class_member(kind, "_fields")) is tuple:
            _require(fields.keys() == set(names), "a named tuple's fields are not its class's")
            return tuple.__new__(kind, [fields[each] for each in names])
        if type(declared := class_member(kind, "__dataclass_fields__")) is dict:
            base: Any = next(b for b in (OrderedDict, dict, object) if issubclass(kind, b))
            with contextlib.suppress(TypeError):  # It is abstract, or extends another built-in.
                return _fill_dataclass(base.__new__(kind), base, declared, fields)
    # A class defined inside a function, for one, has no name to be found by.
    return tuple(fields.values()) if is_tuple else fields


def _fill_dataclass(record: Any, base: Any, declared: Any, given: dict[str, Any]) -> Any:
    kind = type(record)
    holder: Any = SimpleNamespace(__dataclass_fields__=declared)
    declared = {field.name: field for field in dataclasses.fields(holder)}
    values = {n: f.default for n, f in declared.items() if f.default is not dataclasses.MISSING}
    values |= given
    is_whole = all(name in values or not field.init for name, field in declared.items())
    _require(is_whole, "a dataclass lacks a field")
    store = class_member(kind, "__dict__")
    attributes = store.__get__(record) if type(store) is GetSetDescriptorType else {}
    for name, value in values.items():
        member = class_member(kind, name)
        _require(name in declared or member is _ABSENT, "a field would hide part of its class")
        if type(member) is MemberDescriptorType:
            member.__set__(record, value)
        else:
            attributes[name] = value
    if base is not object and class_member(kind, "__post_init__") is not _ABSENT:
        # Transformers' ModelOutput is also a mapping of its fields that are not None.
        for name in declared:
            if values.get(name) is not None:
                base.__setitem__(record, name, values[name])
    return record


def _find_class(module: str, name: str) -> type | None:
    found: Any = sys.modules.get(module)
    for part in name.split(".", _MOST_NESTED):
        if issubclass(type(found), ModuleType):
            found = _module_vars(found).get(part)
        else:
            found = _class_vars(found).get(part) if issubclass(type(found), type) else None
    return found if issubclass(type(found), type) else None


def class_member(kind: type, name: str) -> Any:
    for base in _class_mro(kind):
        if name in (members := _class_vars(base)):
            return members[name]
    return _ABSENT


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
