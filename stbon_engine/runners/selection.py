"""Give a model the fastest runner that can show it computes the same as transformers."""

import gc
import logging
from collections.abc import Callable, Iterator

import torch
from transformers import PreTrainedModel

from stbon_engine.devices import is_out_of_memory
from stbon_engine.errors import ModelLoadError, OptionError
from stbon_engine.model.decoder import Decoder
from stbon_engine.model.experts import Int8Experts
from stbon_engine.model.fusion import fuse_blocks
from stbon_engine.model.packing import pack_weights, release_checkpoint
from stbon_engine.model.survey import check_plain, has_experts, install_attention, twin
from stbon_engine.options import LoadingOptions
from stbon_engine.runners.base import Runner
from stbon_engine.runners.capture import Capture, GraphCapture, uncaptured
from stbon_engine.runners.fast import FastRunner
from stbon_engine.runners.portable import PortableRunner
from stbon_engine.runners.probe import Probe
from stbon_engine.scheduler.limits import StepLimits

logger = logging.getLogger("stbon")
_LARGEST_TRITON_HEAD = 512


def choose_runner(
    model: PreTrainedModel,
    options: LoadingOptions,
    reload: Callable[[], PreTrainedModel] | None,
    *,
    owned: bool,
) -> Runner:
    """An `owned` model may be taken apart, and `reload` gives it again. Any other is left as is."""
    if options.runner != "portable":
        damaged = False
        try:
            check_plain(model)
            if owned and reload is None:  # It could not be had again, so try it on a copy first.
                probe = Probe(model)
                probe.check(FastRunner(install_attention(twin(model)), probe.vocab_size))
            damaged = owned
            return _fast_runner(model if owned else twin(model), options, owned=owned)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"{type(model).__name__} cannot take the fast runner: {error}"
            if options.runner == "fast" or options.quantize or (damaged and reload is None):
                raise ModelLoadError(reason) from error
        logger.warning("%s. It takes the portable one.", reason)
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
    probe = Probe(model, quantized=options.quantize is not None)
    decoder = install_attention(model.eval())
    layers = decoder.layers
    fuse_blocks(layers)
    if owned or options.quantize:
        pack_weights(model, layers, int8=options.quantize == "int8")
    if owned and model.device.type == "cpu":
        release_checkpoint(model)
    most_rows = StepLimits.of(options, model.device.type).most_rows
    for loss, capture, compiled in _gpu_paths(model, decoder, options):
        try:
            from stbon_engine.runners.graphed import GraphedRunner

            graphed = GraphedRunner(
                decoder, probe.vocab_size, capture(), most_rows, compiled=compiled
            )
            probe.check(graphed, graphed.buckets)
            return graphed
        except Exception as error:
            logger.warning("Steps run without %s. %s: %.300s", loss, type(error).__name__, error)
        graphed = None  # type: ignore[assignment]
        gc.collect()  # Its graphs and their memory.
    runner = FastRunner(decoder, probe.vocab_size)
    probe.check(runner)
    return runner


def _gpu_paths(
    model: PreTrainedModel, decoder: Decoder, options: LoadingOptions
) -> Iterator[tuple[str, Callable[[], Capture], bool]]:
    """Fastest first: what is lost if it fails, its capture, and whether it is compiled."""
    if model.device.type != "cuda":
        return
    if (size := max(spec.head_size for spec in decoder.specs)) > _LARGEST_TRITON_HEAD:
        logger.warning("Steps run without Triton's attention: a head of %d is too large.", size)
        return
    if options.cuda_graphs and _routes_on_host(model):
        logger.warning("Steps run without CUDA graphs: the experts are routed on the host here.")
    elif options.cuda_graphs:
        if options.compile:
            yield "torch.compile", GraphCapture, True
        yield "CUDA graphs", GraphCapture, False
    yield "Triton's attention", lambda: uncaptured, False


def _routes_on_host(model: PreTrainedModel) -> bool:
    """Experts stay on the device only with torch's grouped kernel, and a capture that fails on a
    host read can leave the allocator unable to free memory."""
    grouped = model.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    in_turns = any(isinstance(module, Int8Experts) for module in model.modules())
    return in_turns or (has_experts(model) and not grouped)
