"""The decoding options that every command takes."""

import argparse
from typing import Any

from stbon_engine import DecodingOptions
from stbon_engine.options import SAMPLING_OPTIONS

_FLAGS = {
    "best_of": int,
    "max_tokens": int,
    "thinking_budget": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "repetition_penalty": float,
    "window": str,
    "seed": int,
}


def add_decoding_flags(group: argparse._ArgumentGroup) -> None:
    for name, kind in _FLAGS.items():
        default = DecodingOptions.model_fields[name].default
        note = None if default is None else f"default: {default}"
        if name in SAMPLING_OPTIONS:
            note = f"default: the model's own, or else {default}"
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=note)


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(args).items()
        if name in DecodingOptions.model_fields and value is not None
    }
