"""A path to an object is a tuple of steps, such as a variable, an attribute and a key. `written` makes it text."""

from __future__ import annotations

from typing import NamedTuple, Tuple

# The sorts of step. A phrase describes what no code could name. The last two stand for many steps, in a pattern.
VARIABLE, ATTRIBUTE, INDEX, KEY, LOCAL, CLOSURE, PHRASE, ELISION, ANY_INDEX, ANY_MEMBER = range(10)
_FORMS = {
    **{
        VARIABLE: "{0}",
        ATTRIBUTE: ".{0}",
        INDEX: "[{0}]",
        KEY: "[{0!r}]",
        ANY_INDEX: "[*]",
        ANY_MEMBER: ".*",
    },
    **{LOCAL: '{1}() local "{0}"', CLOSURE: '{1}() closure "{0}"', PHRASE: "{0}", ELISION: "{0}"},
}
_MOST_STEPS, _LONGEST_TEXT, _LONGEST_NAME = 32, 160, 60


class Step(NamedTuple):
    sort: int
    name: str | int = ""
    # The function that has the local or the closure.
    function: str = ""
    # It leads to a module's registered child, parameter or buffer.
    is_member: bool = False

    @property
    def is_code(self) -> bool:
        return self.sort not in (LOCAL, CLOSURE, PHRASE)

    def text(self, is_first: bool = False) -> str:
        text = _FORMS[self.sort].format(self.name, self.function)
        return text if is_first or self.is_code else f" → {text}"


Path = Tuple[Step, ...]

# A reference that has no name, which a path leaves out, and an element whose key or position is not given.
UNNAMED, SOME_ELEMENT, _CUT = Step(ELISION), Step(ELISION, "[…]"), Step(ELISION, "…")
ANY, ANY_LAYER = Step(ANY_INDEX), Step(ANY_MEMBER)
# The references that a tensor makes from C++.
GRAPH, GRAD, BASE = Step(PHRASE, "autograd graph"), Step(ATTRIBUTE, "grad"), Step(ATTRIBUTE, "_base")


def dotted(first: str, *attributes: str) -> Path:
    return (Step(VARIABLE, first), *map(attribute, attributes))


def phrase(words: str) -> Path:
    return (Step(PHRASE, words),)


def attribute(name: object) -> Step:
    return Step(ATTRIBUTE, name[:_LONGEST_NAME]) if type(name) is str else UNNAMED


def member(name: object) -> Step:
    """As code writes it: `.fc`, or `[0]` in a `Sequential`."""
    step = Step(INDEX, name) if type(name) is str and name.isdigit() else attribute(name)
    return step._replace(is_member=True)


def key(value: object) -> Step:
    if type(value) is str:
        return Step(KEY, value[:_LONGEST_NAME])
    return Step(KEY, value) if type(value) is int and value.bit_length() < 64 else SOME_ELEMENT


def longer(path: Path, step: Step) -> Path:
    if step == UNNAMED or len(path) > _MOST_STEPS:
        return path
    return (*path, step if len(path) < _MOST_STEPS else _CUT)


def is_within(path: Path, start: Path) -> bool:
    return path[: len(start)] == start


def written(path: Path) -> str:
    text = ""
    for step in path:
        if len(text) >= _LONGEST_TEXT:
            return text + _CUT.text()
        text += step.text(is_first=not text)
    return text
