"""An agent as one ONNX file, with its normalisation and frame stacking inside."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from sb3_ext.errors import InputError, notice
from sb3_ext.export.graph import ActingGraph
from sb3_ext.loading import Agent
from sb3_ext.loading.goals import joins_goal
from sb3_ext.policies.actor_critic import unchecked_distributions
from sb3_ext.storage.atomic import atomic_write


def export_onnx(agent: Agent, path: Path, task: str | None = None) -> str:
    """Returns the graph's inputs and outputs, in words."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("ONNX needs an extra: pip install 'sb3-ext[onnx]'")
    if task is not None:
        agent.for_task(task)  # refuses a task that cannot be played alone
    if agent.normalizer and joins_goal(agent.model.observation_space, agent.normalizer.observation_space):
        raise InputError(f"{agent.path}: a normalised HER model from before SB3 1.1 cannot be exported as ONNX")
    graph = ActingGraph(agent, task).eval()
    if getattr(agent.model, "layout", None) == "joint":  # its batch is one row of each task
        exported = _converted(graph, len(agent.model.tasks), any_batch=False)  # type: ignore[attr-defined]
    else:
        exported = _converted(graph, 2, any_batch=True)  # torch would take a batch of 1 for a constant
        if exported.model.graph.inputs[0].shape[0] == 2:
            notice("the network's code fixes the batch size, as `len(tensor)` does, so the graph takes one observation")
            exported = _converted(graph, 1, any_batch=False)
    with atomic_write(path) as file:
        file.write(exported.model_proto.SerializeToString())
    sides = exported.model.graph.inputs, exported.model.graph.outputs
    return " -> ".join(", ".join(f"{each.name} {each.dtype.numpy()}{each.shape}" for each in side) for side in sides)


def _converted(graph: ActingGraph, batch_size: int, any_batch: bool) -> Any:
    inputs, batch = graph.example_inputs(batch_size), torch.export.Dim("batch")
    with _tracing():
        exported = torch.onnx.export(
            graph,
            (),
            kwargs={"inputs": inputs},
            input_names=list(inputs),
            output_names=list(graph(inputs)),
            dynamic_shapes={"inputs": {name: {0: batch} for name in inputs}} if any_batch else None,
            dynamo=True,
            verbose=False,
        )
    assert exported is not None
    for node in exported.model.graph:
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    return exported


@contextmanager
def _tracing() -> Iterator[None]:
    """Without the exporter's chatter."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with torch.no_grad(), unchecked_distributions(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
