"""The options of a model and of a request, each defined once for every interface."""

from collections.abc import Callable, Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    ValidationError,
)

from stbon_engine.errors import InvalidOptionError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_BEST_OF = 256
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "repetition_penalty")
"""Where a call leaves one of these alone, or gives None, the checkpoint's own value holds."""


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


AnswerKind = Literal["auto", "number", "boxed", "letter", "json", "none"]


def _as_name(value: Any) -> Any:
    """A torch.dtype or torch.device stands for its name."""
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value


def _as_path(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


def _sendable(token: SecretStr) -> SecretStr:
    """The HTTP client quotes a header that it cannot send, such as one with a newline."""
    text = token.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("this is not a hub token, which is one line of ASCII")
    return SecretStr(text)


_Named = BeforeValidator(_as_name)
Temperature = Annotated[float, Field(ge=0)]
TopK = Annotated[int, Field(ge=0)]
TopP = Annotated[float, Field(gt=0, le=1)]
Penalty = Annotated[float, Field(gt=0)]
StopString = Annotated[str, StringConstraints(min_length=1, max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[
    list[StopString], Field(max_length=MAX_STOP_STRINGS), BeforeValidator(_as_list)
]


class LoadingOptions(BaseModel):
    """How a model is loaded. Adapters with equal loading options share one engine."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    device: Annotated[str, _Named] = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], _Named] = "auto"
    device_map: str | dict[str, int | str] | None = None
    quantize: Literal["int8"] | None = None
    runner: Literal["auto", "fast", "portable"] = "auto"
    cuda_graphs: bool = True
    compile: bool = True
    """Fuse the layers inside the CUDA graphs with torch.compile."""
    cache_bytes: int | None = Field(default=None, gt=0)
    """The budget of the key-value cache. By default, a share of the memory that is free."""
    prefix_cache_bytes: int | None = Field(default=None, ge=0)
    """The part of the budget that finished requests may keep for later ones. 0 keeps nothing."""
    max_batch_tokens: int | None = Field(default=None, ge=16, le=8192)
    """The rows of one step. By default, 2,048 on CUDA and 512 elsewhere."""
    gguf_file: str | None = None
    """The file to load, of those in a repository or folder of GGUF files."""
    chat_template: str | None = Field(default=None, min_length=1, repr=False)
    """Jinja source, in place of the tokenizer's own template."""
    revision: str | None = None
    cache_dir: Annotated[str | None, BeforeValidator(_as_path)] = None
    local_files_only: bool = False
    token: Annotated[SecretStr, AfterValidator(_sendable)] | None = Field(
        default=None, exclude=True, repr=False
    )
    trust_remote_code: bool = False
    allow_pickle: bool = False


class DecodingOptions(BaseModel):
    """How one answer is sampled and picked."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    strategy: Literal["st-bon", "consensus", "vote", "reward"] = "st-bon"
    best_of: int = Field(default=10, ge=1, le=MAX_BEST_OF)
    window: Annotated[int, Field(ge=0)] | Literal["auto"] = 20
    """The steps of voting after the split step. "auto" takes as many as the split took."""
    max_split_step: int = Field(default=128, ge=1)
    """Voting starts here even if some branches are still the same."""
    early_score: Literal["coe", "last-layer", "rouge-l"] = "coe"
    """What ST-BoN compares the branches by. "coe" is the paper's method, the rest its ablations."""
    extract_answer: AnswerKind | Callable[[str], Any] = "auto"
    """What "vote" and "consensus" count. A function returns a text's answer, or None."""
    reward: Annotated[str, Field(min_length=1)] | Callable[[Any, str], float] | None = None
    """For "reward": a reward model's hub id or folder, or a function of a prompt and an answer."""
    temperature: Temperature = 0.7
    top_k: TopK = 20
    """0 samples from the whole vocabulary."""
    top_p: TopP = 0.95
    repetition_penalty: Penalty = 1.0
    max_tokens: int = Field(
        default=1024, ge=1, validation_alias=AliasChoices("max_tokens", "max_new_tokens")
    )
    """If it is not given, a model that thinks gets its thinking on top of the default."""
    thinking_budget: int | None = Field(default=None, ge=0)
    """Thinking is closed after this many tokens, and always in time for an answer."""
    stop: StopStrings | None = None
    seed: int | None = None
    raw: bool = False
    """Send a string as it is, without the chat template."""
    continue_final_message: bool = True
    """Continue a last message of the assistant's. Otherwise a new turn follows it."""
    draft: bool = True
    """Check guessed tokens along with each step. It changes the speed, not the sample."""
    template_options: dict[str, Any] | None = None
    """Switches of the chat template, such as `enable_thinking`."""


class RequestOptions(DecodingOptions):
    """The decoding options, plus what one call asks of the answer's form."""

    tools: list[dict[str, Any]] | None = None
    """Tools in OpenAI's format: {"type": "function", "function": {"name", "parameters", ...}}."""
    tool_choice: str = "auto"
    """"auto", "none", "required" or the name of the tool that must be called."""
    parallel_tool_calls: bool = True
    response_schema: dict[str, Any] | None = None
    """The JSON Schema of the answer. {"type": "object"} is JSON mode."""


Options = TypeVar("Options", bound=BaseModel)


def parse_options(kind: type[Options], *layers: Mapping[str, Any]) -> Options:
    """Validate options, with later layers overriding earlier ones."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "max_new_tokens" in layer or "max_tokens" in layer:
            merged.pop("max_new_tokens", None)
            merged.pop("max_tokens", None)
        merged.update(layer)
    if issubclass(kind, DecodingOptions):
        merged = {k: v for k, v in merged.items() if v is not None or k not in SAMPLING_OPTIONS}
    try:
        return kind.model_validate(merged)
    except ValidationError as error:
        raise option_error(error) from None


def option_error(error: ValidationError) -> InvalidOptionError:
    """Name each bad option with its value and its rule."""
    problems = []
    for problem in error.errors():
        name, value = (problem["loc"] or ("options",))[0], problem["input"]
        if problem["type"] == "extra_forbidden":
            problems.append(f"unknown option {name!r}")
        elif name != "token" and isinstance(value, int | float | str):
            problems.append(f"{name}={value!r:.60}: {problem['msg']}")
        else:
            problems.append(f"{name}: {problem['msg']}")
    return InvalidOptionError("; ".join(problems))
