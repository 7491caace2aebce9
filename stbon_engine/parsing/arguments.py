"""Checks the arguments of a call that no grammar has held to its tool's schema."""

import json
from contextlib import suppress
from typing import Any


def checked_arguments(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """The arguments in the schema's types, or a ValueError that says why they do not fit."""
    # Few models need jsonschema, so the rest do not wait for its import.
    from jsonschema.exceptions import best_match
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    arguments = dict(arguments)
    try:
        # With no registry of its own, a validator would fetch a remote $ref.
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        # Some formats write every value as text, and transformers casts none behind a $ref.
        for name in {error.path[0] for error in validator.iter_errors(arguments) if error.path}:
            with suppress(TypeError, ValueError):
                arguments[name] = json.loads(arguments[name], parse_constant=str)
        misfit = best_match(validator.iter_errors(arguments))
    except Exception as error:
        # A malformed schema can raise anything.
        raise ValueError(f"The tool's schema cannot be checked: {error!s:.200}") from error
    if misfit:
        raise ValueError(
            f"The arguments do not fit the schema at {misfit.json_path}: {misfit.message:.200}"
        )
    return arguments
