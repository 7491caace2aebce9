"""What Serve and Ray Data share: the model that each replica loads, and the room that it gets."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle
from ray._private.state import available_resources_per_node

from stbon_engine.errors import CapacityError, OptionError
from stbon_engine.options import LoadingOptions, parse_options
from stbon_integrations.ray.cluster import require_cluster

if TYPE_CHECKING:
    from stbon_engine import Engine


@dataclass(frozen=True)
class Model:
    id: str
    loading: LoadingOptions

    @classmethod
    def parse(cls, model_id: str | PathLike[str], loading: Mapping[str, Any]) -> "Model":
        options = parse_options(LoadingOptions, loading)
        if options.token is not None:
            raise OptionError(
                "Ray would store a token with the replicas' settings. "
                "Set HF_TOKEN, or run `hf auth login`, on each node instead."
            )
        path = Path(model_id)  # A worker need not have this process's working directory.
        return cls(str(path.absolute()) if path.exists() else fspath(model_id), options)

    def load(self) -> "Engine":
        from stbon_engine import Engine

        return Engine(self.id, **dict(self.loading))


def resources(
    model: Model, replicas: int, cpus: float | None, gpus: float | None
) -> dict[str, Any]:
    """Each replica's share. Ray hides the GPUs from a replica that asks for none, and gives it as
    many threads as it has CPUs."""
    if replicas < 1 or (cpus or 0) < 0 or (gpus or 0) < 0:
        raise OptionError(
            f"replicas must be at least 1, and cpus and gpus at least 0: "
            f"{replicas=}, {cpus=}, {gpus=}."
        )
    require_cluster()
    nodes = available_resources_per_node().values()
    if gpus is None:
        gpus = float(model.loading.device != "cpu" and "GPU" in ray.cluster_resources())
        if (free := sum(int(node.get("GPU", 0)) for node in nodes)) < gpus * replicas:
            raise CapacityError(
                f"{replicas} replicas need a GPU each, and the cluster has {free} free. "
                "Give gpus= to share GPUs, or to wait for more."
            )
    if cpus is None:
        cpus = 1 if gpus else widest_share([node.get("CPU", 0) for node in nodes], replicas)
    return {"num_cpus": cpus, "num_gpus": gpus}


def widest_share(free: list[float], replicas: int) -> float:
    """The most CPUs that every replica can have, with one left for Ray Data's reads and writes."""
    *others, widest = sorted(free)
    usable = [*others, max(widest - 1, 0)]
    for share in range(int(widest), 0, -1):
        if sum(cpus // share for cpus in usable) >= replicas:
            return share
    return 0  # They take turns on the CPUs, with a thread each.


def pack(value: object) -> bytes:
    """Functions in the options travel by value, lambdas included."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise OptionError(f"The request cannot be sent to the cluster: {error}") from error
