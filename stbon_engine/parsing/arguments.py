"""Checks the arguments of a call that no grammar has held to all of its tool's schema."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


def checked_arguments(
    arguments: dict[str, Any], schema: dict[str, Any], texts: Mapping[str, str]
) -> dict[str, Any]:
    """The arguments in the schema's types, or a ValueError that says why they do not fit.

    Where strings have no quotes, 42 may be a number or a string: `texts` has the other reading.
    """
    # Few models need jsonschema, so the rest do not wait for its import.
    from jsonschema.exceptions import best_match
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    arguments = dict(arguments)
    try:
        # With no registry of its own, a validator would fetch a remote $ref.
        kind = validator_for(schema, Draft202012Validator)
        validator = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
        for name in {error.path[0] for error in validator.iter_errors(arguments) if error.path}:
            if name in texts:
                arguments[name] = texts[name]
                continue
            # transformers casts no text behind a $ref.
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
