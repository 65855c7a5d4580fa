"""Run-time checks of the source's array annotations, through jaxtyping's import hook."""

import inspect

import jaxtyping
from beartype import BeartypeConf, beartype

_check_types = beartype(conf=BeartypeConf(is_pep484_tower=True))
_jaxtyped = jaxtyping.jaxtyped


def install_shape_checks(packages):
    """Applies to the modules of `packages` that are imported afterwards."""
    jaxtyping.jaxtyped = _build_selective_decorator
    jaxtyping.install_import_hook(packages, f"{__name__}.check_array_annotations")


def check_array_annotations(function):
    """mypy checks the other annotations, some of which cannot be resolved at run time."""
    function.__annotations__ = _select_array_annotations(function)
    return _check_types(function)


def _build_selective_decorator(*, typechecker):
    """Skips functions with no array annotation, whose wrappers cost time and check nothing."""

    def decorate_definition(definition):
        if inspect.isfunction(definition) and not _select_array_annotations(definition):
            return definition
        return _jaxtyped(definition, typechecker=typechecker)

    return decorate_definition


def _select_array_annotations(function):
    annotations = function.__annotations__.items()
    return {name: hint for name, hint in annotations if "jaxtyping" in repr(hint)}
