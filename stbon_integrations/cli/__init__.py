"""The `stbon` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import get_args

from stbon_engine import LoadingOptions, STBoNError
from stbon_engine.options import DEFAULT_MODEL
from stbon_integrations.cli import ask, evaluate

_COMMANDS = {
    "ask": (ask, "stream the answer to one prompt"),
    "eval": (evaluate, "find out which strategy pays on your questions"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="stbon", description="Best-of-N answers from a local Hugging Face model."
    )
    parser.add_argument("--version", action="version", version=version("stbon"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        _add_loading_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    args.loading = {
        name: value
        for name, value in vars(args).items()
        if name in LoadingOptions.model_fields and value is not None
    }
    try:
        args.run(args)
    except STBoNError as error:
        print(f"stbon: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        sys.stdout = None  # The reader has gone, so the flush at exit would fail too.
        return 141
    return 0


def _add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a hub id, folder or GGUF file (default: %(default)s)",
    )
    add("--revision", help="a branch, tag or commit on the hub")
    add("--gguf-file", metavar="NAME", help="the file to load from a GGUF repository")
    add("--cache-dir", metavar="FOLDER", help="where the hub's files are kept")
    add("--local-files-only", action="store_true", default=None, help="download nothing")
    add("--device", help="cpu, cuda, cuda:1 or mps (default: the best there is)")
    add("--dtype", choices=get_args(LoadingOptions.model_fields["dtype"].annotation))
    add("--quantize", choices=["int8"])
    add("--trust-remote-code", action="store_true", default=None, help="run the model's own code")
