"""What the modules that `loader.py` imports get for `typing`.

The real module cannot be loaded privately, because from Python 3.12 its C half looks for it in `sys.modules`. From
3.14, the job's copy imports more when it is used. The agent needs only named tuples of it at run time, so every other
name is a placeholder that can be subscripted, called and inherited from.
"""

from collections import namedtuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Placeholder:
    def __getitem__(self, parameters: object) -> "_Placeholder":
        return self

    def __call__(self, *arguments: object, **keywords: object) -> "_Placeholder":
        return self

    def __mro_entries__(self, bases: object) -> "tuple[type, ...]":
        return (_Subscriptable,)


class _Subscriptable:
    def __class_getitem__(cls, parameters: object) -> type:
        return cls


class _NamedTupleType(type):
    def __new__(cls, name: str, bases: "tuple[type, ...]", body: "dict[str, Any]") -> "Any":
        if not bases:
            return super().__new__(cls, name, bases, body)
        fields = list(body["__annotations__"])
        defaults = [body.pop(field) for field in fields if field in body]
        made = namedtuple(name, fields, defaults=defaults)  # type: ignore[misc]
        for attribute, value in body.items():
            setattr(made, attribute, value)
        return made


class NamedTuple(metaclass=_NamedTupleType):
    pass


def cast(kind: object, value: object) -> object:
    return value


def __getattr__(name: str) -> _Placeholder:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Placeholder()
