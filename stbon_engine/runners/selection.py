"""Give a model the fastest runner that can show it computes the same as transformers."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from stbon_engine.devices import is_out_of_memory
from stbon_engine.errors import ModelLoadError, OptionError
from stbon_engine.model.decoder import Decoder
from stbon_engine.model.fusion import fuse_blocks
from stbon_engine.model.packing import pack_weights, release_checkpoint
from stbon_engine.model.survey import (
    check_plain,
    install_attention,
    twin,
)
from stbon_engine.options import LoadingOptions
from stbon_engine.runners.base import Runner
from stbon_engine.runners.capture import GraphCapture
from stbon_engine.runners.fast import FastRunner
from stbon_engine.runners.portable import PortableRunner
from stbon_engine.runners.probe import Probe

logger = logging.getLogger("stbon")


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
    try:
        runner = PortableRunner(twin(model))
        Probe(model).check(runner)
    except Exception as error:
        raise ModelLoadError(f"{type(model).__name__} cannot run in branches: {error}") from error
    return runner


def _fast_runner(model: PreTrainedModel, options: LoadingOptions, *, owned: bool) -> FastRunner:
    probe = Probe(model)
    specs, layers = install_attention(model.eval())
    fuse_blocks(layers)
    if owned or options.quantize:
        pack_weights(model, layers, int8=options.quantize == "int8")
    if owned and model.device.type == "cpu":
        release_checkpoint(model)
    runner = FastRunner(Decoder(model, specs, layers), probe.vocab_size)
    probe.check(runner, quantized=options.quantize is not None)
    if runner.device.type == "cuda" and options.cuda_graphs and not _routes_on_host(model):
        try:
            from stbon_engine.runners.graphed import GraphedRunner
        except ImportError as error:
            logger.warning("Steps run without CUDA graphs. %s", error)
        else:
            return GraphedRunner(runner, GraphCapture(), compiled=options.compile)
    return runner


def _routes_on_host(model: PreTrainedModel) -> bool:
    """Experts stay on the device only with torch's grouped kernel, and a capture that fails on a
    host read can leave the allocator unable to free memory."""
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    grouped = model.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    return has_experts and not grouped
