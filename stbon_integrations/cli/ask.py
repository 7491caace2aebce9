"""`stbon ask`: stream one answer."""

import argparse
import sys

import stbon_engine
from stbon_engine import DecodingOptions
from stbon_engine.options import parse_options
from stbon_integrations.cli.flags import add_decoding_flags, given_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="the question, or - to read it from standard input")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--show-branches",
        action="store_true",
        help="show the branches, where they split, the votes and the tokens saved",
    )
    group = parser.add_argument_group("decoding")
    add_decoding_flags(group)
    group.add_argument("--strategy", help="st-bon, consensus or vote (default: st-bon)")
    group.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")
    group.add_argument("--raw", action="store_true", help="do not apply the chat template")


def run(args: argparse.Namespace) -> None:
    options = given_options(args)
    parse_options(DecodingOptions, options)  # A typo should not wait for the model to load.
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if args.system:
        prompt = [{"role": "system", "content": args.system}, {"role": "user", "content": prompt}]

    print(f"Loading {args.model} ...", file=sys.stderr)
    # For one answer, compiling takes longer than it saves, and nothing reuses a prefix.
    engine = stbon_engine.Engine(args.model, compile=False, prefix_cache_bytes=0, **args.loading)
    for chunk in engine.stream(prompt, **options):
        print(chunk.reasoning, end="", file=sys.stderr, flush=True)
        print(chunk.text, end="", flush=True)
    print()
    assert chunk.result is not None
    if chunk.result.finish_reason == "length":
        count = chunk.result.usage.completion_tokens
        print(f"The answer was cut off after {count} tokens.", file=sys.stderr)
    if args.show_branches:
        from stbon_integrations.cli.branches import show_branches

        show_branches(chunk.result, engine)
