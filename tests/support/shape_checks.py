"""The type checker that jaxtyping's import hook applies to the source under test."""

from beartype import BeartypeConf, beartype

_check_types = beartype(conf=BeartypeConf(is_pep484_tower=True))


def check_array_annotations(function):
    """mypy checks the other annotations, some of which cannot be resolved at run time."""
    annotations = function.__annotations__.items()
    function.__annotations__ = {
        name: hint for name, hint in annotations if "jaxtyping" in repr(hint)
    }
    return _check_types(function)
