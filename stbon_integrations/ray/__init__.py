"""Replicas of the engine on Ray: a Serve deployment with its client, and a Ray Data stage."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError("Running on Ray needs stbon's `ray` extra.", name="ray")

from stbon_integrations.ray.client import RayEngine
from stbon_integrations.ray.cluster import private_cluster
from stbon_integrations.ray.data import answer_dataset, on_replicas
from stbon_integrations.ray.deployment import deploy

__all__ = ["RayEngine", "answer_dataset", "deploy", "on_replicas", "private_cluster"]
