"""`onnx`: a policy as one ONNX file."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

import jax
import numpy as np

from kinegrad import archives, checks
from kinegrad.archives import Location
from kinegrad.errors import UnsupportedError
from kinegrad.learning.policy.policies import Policy
from kinegrad.numerics.jax_shims import to_program


def onnx(policy: Policy, path: Location) -> Path:
    """Write a policy with its normaliser and its bounds, and return the path. It needs `onnx`.

    The graph maps "obs" (batch, observation_size) to "action" (batch, action_size), in float32.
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
    program = to_program(jax.make_jaxpr(policy)(np.zeros(policy.observation_size, np.float32)))
    model = OnnxGraph(
        program, {"obs": policy.observation_size}, {"action": policy.action_size}
    ).model
    model.producer_name, model.producer_version = "kinegrad", metadata.version("kinegrad")
    if policy.task:
        model.metadata_props.add(key="task", value=policy.task)
    with archives.atomic_write(path) as file:
        file.write(model.SerializeToString())
    return path
