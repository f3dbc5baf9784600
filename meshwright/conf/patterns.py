"""How a config names some of a model's parameters."""

from fnmatch import fnmatchcase


def matches(pattern: str, name: str) -> bool:
    """A pattern matches a parameter's name, or the path of a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('.')}.*")
