"""`onnx`: a policy as one ONNX file."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from kinegrad import archives, checks
from kinegrad.archives import Location
from kinegrad.errors import UnsupportedError
from kinegrad.learning.policy.policies import Policy
from kinegrad.numerics.jax_shims import to_program


def onnx(policy: Policy, path: Location) -> Path:
    """Write a policy with its normaliser and its bounds, and return the path. It needs `onnx`.

    The graph maps "obs" (batch, frame_size) to "action" (batch, action_size), in float32. With a
    history it is `policy.step`: it also takes "memory", at first zeros, and gives "next_memory".
    A network of your own that uses an operation with no translation raises `UnsupportedError`.
    """
    checks.check_type("policy", policy, Policy, "apg.train(...).policy or apg.load_policy(...)")
    archives.check_destination(path := archives.as_path("path", path), "policy.onnx")
    try:
        from kinegrad.export.onnx_graph import OnnxGraph
    except ImportError as error:
        raise UnsupportedError(
            f"Writing ONNX needs a package: pip install onnx ({error})"
        ) from None
    inputs, outputs = {"obs": policy.frame_size}, {"action": policy.action_size}
    if policy.history > 1:
        inputs["memory"] = outputs["next_memory"] = len(policy.init())

    def act(obs: Array, *memory: Array) -> Any:
        return policy.step(memory[0], obs) if memory else policy(obs)

    examples = (np.zeros(size, np.float32) for size in inputs.values())
    model = OnnxGraph(to_program(jax.make_jaxpr(act)(*examples)), inputs, outputs).model
    model.producer_name, model.producer_version = "kinegrad", metadata.version("kinegrad")
    if policy.task:
        model.metadata_props.add(key="task", value=policy.task)
    with archives.atomic_write(path) as file:
        file.write(model.SerializeToString())
    return path
