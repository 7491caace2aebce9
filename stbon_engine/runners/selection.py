"""Give a model the fastest runner that can show it computes the same as transformers."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stbon_engine.devices import is_out_of_memory
from stbon_engine.errors import ModelLoadError, OptionError
from stbon_engine.options import LoadingOptions
from stbon_engine.runners.agreement import disagreement
from stbon_engine.runners.base import ROOT, Rows, Runner
from stbon_engine.runners.cuda.capture import GraphCapture
from stbon_engine.runners.decoder import Decoder
from stbon_engine.runners.fast import FastRunner
from stbon_engine.runners.fusion import fuse_blocks
from stbon_engine.runners.packing import pack_weights, release_checkpoint
from stbon_engine.runners.portable import PortableRunner
from stbon_engine.runners.survey import (
    UnsupportedModelError,
    check_plain,
    install_attention,
    twin,
)

logger = logging.getLogger("stbon")
_PROBE_LENGTH = 6


def choose_runner(
    model: PreTrainedModel,
    options: LoadingOptions,
    reload: Callable[[], PreTrainedModel] | None,
    *,
    owned: bool,
) -> Runner[Any]:
    """An `owned` model may be taken apart, and `reload` gives it again. Any other is left as is."""
    if options.runner != "portable":
        damaged = False
        try:
            check_plain(model)
            damaged = owned
            return _fast_runner(model if owned else twin(model), options, owned=owned)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"{type(model).__name__} cannot take the fast runner: {error}"
            if options.runner == "fast" or options.quantize or (damaged and reload is None):
                raise ModelLoadError(reason) from error
        logger.info("%s. It takes the portable one.", reason)
        if damaged and reload:
            model.to_empty(device="meta")
            model = reload()
    elif options.quantize:
        raise OptionError(f"quantize={options.quantize!r} needs the fast runner.")
    return PortableRunner(twin(model))


def _fast_runner(model: PreTrainedModel, options: LoadingOptions, *, owned: bool) -> FastRunner:
    vocab_size = model.config.get_text_config(decoder=True).vocab_size
    tokens = [(1000 + 371 * index) % vocab_size for index in range(_PROBE_LENGTH)]
    expected = twin(model)(
        torch.tensor([tokens], device=model.device), output_hidden_states=True, use_cache=False
    )
    sites, layers = install_attention(model.eval())
    fuse_blocks(layers)
    if owned or options.quantize:
        pack_weights(model, layers, int8=options.quantize == "int8")
    if owned and model.device.type == "cpu":
        release_checkpoint(model)
    runner = FastRunner(Decoder(model, sites, layers), expected.logits.shape[-1])
    _probe(runner, tokens, expected.logits[0], torch.cat(expected.hidden_states), options)
    if runner.device.type == "cuda" and options.cuda_graphs:
        try:
            from stbon_engine.runners.cuda.graphed import GraphedRunner
        except ImportError as error:
            logger.warning("Steps run without CUDA graphs. %s", error)
        else:
            return GraphedRunner(runner, GraphCapture(), compiled=options.compile)
    return runner


def _probe(
    runner: FastRunner, tokens: list[int], logits: Tensor, hidden: Tensor, options: LoadingOptions
) -> None:
    """Run the tokens as a prompt and then as a tree, in which a stray row must change nothing."""
    cache, last = runner.new_cache(len(tokens)), len(tokens) - 2
    trunk = range(last)
    runner.step([Rows(cache, 0, tokens[:last], trunk, range(ROOT, last - 1), 0, is_prompt=True)])
    tree = Rows(
        cache,
        first_node=last,
        tokens=[tokens[0], *tokens[last:]],
        positions=[last, last, last + 1],
        parents=[last - 1, last - 1, last + 1],
        outputs=2,
        hidden=True,
    )
    output = runner.step([tree])
    assert output.logits is not None and output.hidden is not None
    for ours, theirs in ((output.logits, logits[last:]), (output.hidden, hidden[:, last:])):
        if problem := disagreement(ours, theirs, quantized=options.quantize is not None):
            raise UnsupportedModelError(f"against transformers, {problem}")
