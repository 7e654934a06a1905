"""Exported policies, in C and in ONNX Runtime, and the folders that libraries are written to."""

import dataclasses
import subprocess
import sys

import c_programs
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from c_programs import Instance

import kinegrad as kg
from kinegrad import apg
from kinegrad.learning.policy.networks import MLP
from kinegrad.learning.policy.normalizer import RunningNormalizer


class Gated(nn.Module):
    """Most of what users' own networks are made of."""

    @nn.compact
    def __call__(self, x):
        value, gate = jnp.split(nn.LayerNorm()(nn.Dense(24)(x)), 2)
        y = nn.gelu(value) * nn.sigmoid(gate) + nn.relu(value) + nn.softplus(gate)
        first, second, third = y.reshape(3, 4)
        rows = nn.Dense(4)(jnp.stack([third, first, second], 1).T)
        attended = nn.softmax(rows @ rows.T) @ rows
        return nn.Dense(3)(
            jnp.concatenate([nn.silu(attended).ravel(), x[1:3], jnp.ones(1, x.dtype)])
        )


class Sorting(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.sort(nn.Dense(3)(x))


def policy_of(network, seed=0):
    """It reads 7 of 8 entries, and its weights are large enough for every layer to matter."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    params = network.init(jax.random.key(0), normal(7))
    params = jax.tree.map(lambda x: normal(*x.shape) / np.float32(len(x) ** 0.5), params)
    bounds = np.array([[-1, 0, -3], [1, 2, -2]], np.float32)
    return apg.Policy(
        params, RunningNormalizer(normal(7), normal(7) ** 2), bounds, network, 8, "toy"
    )


OBSERVATIONS = np.random.default_rng(1).normal(size=(50, 8)) * np.geomspace(0.1, 100, 50)[:, None]
NETWORKS = pytest.mark.parametrize("network", [MLP((600, 512), 3), Gated()], ids=["mlp", "own"])


@NETWORKS
def test_c_gives_the_actions_of_python(network, tmp_path):
    policy = policy_of(network)
    instance = Instance(kg.export.library(policy, tmp_path / "out"))
    healths, actions = zip(
        *(instance.call("act", x, outputs=[3]) for x in OBSERVATIONS), strict=True
    )
    assert not any(healths)
    np.testing.assert_allclose(actions, policy(OBSERVATIONS), rtol=0, atol=1e-5)
    assert np.ptp(actions, axis=0).min() > 0.3

    bad = instance.constant("BAD_MEASUREMENT")
    for value in (np.nan, np.inf):
        np.testing.assert_equal(
            instance.call("act", np.full(8, value), outputs=[3]), (bad, actions[-1])
        )
    instance.call("reset")
    np.testing.assert_equal(
        instance.call("act", np.full(8, np.nan), outputs=[3]), (bad, [0, 1, -2.5])
    )


@NETWORKS
def test_onnx_runtime_gives_the_actions_of_python(network, tmp_path):
    policy = policy_of(network)
    path = kg.export.onnx(policy, tmp_path / "walk.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for batch in (OBSERVATIONS, OBSERVATIONS[:1]):
        (actions,) = session.run(["action"], {"obs": batch.astype(np.float32)})
        np.testing.assert_allclose(actions, policy(batch), rtol=0, atol=1e-5)


def test_c_and_onnx_keep_the_history(tmp_path):
    policy = dataclasses.replace(policy_of(MLP((8,), 3)), observation_size=14, history=7)
    frames = np.random.default_rng(2).normal(size=(10, 2))
    stacked = frames[np.maximum(np.arange(10)[:, None] - np.arange(7), 0)].reshape(10, 14)
    instance = Instance(kg.export.library(policy, tmp_path / "out"))
    session = onnxruntime.InferenceSession(kg.export.onnx(policy, tmp_path / "walk.onnx"))
    for _ in range(2):
        memory = np.zeros((1, 7), np.float32)
        for frame, expected in zip(frames, policy(stacked), strict=True):
            given = {"obs": np.float32([frame]), "memory": memory}
            action, memory = session.run(["action", "next_memory"], given)
            np.testing.assert_allclose(action[0], expected, rtol=0, atol=1e-5)
            assert instance.call("act", np.full(2, np.nan), outputs=[3])[0], "and is not kept"
            health, action = instance.call("act", frame, outputs=[3])
            np.testing.assert_allclose(np.r_[health, action], np.r_[0, expected], rtol=0, atol=1e-5)
        instance.call("reset")


def test_onnx_says_what_is_wrong_and_writes_nothing(tmp_path, monkeypatch):
    policy, path = policy_of(MLP((4,), 3)), tmp_path / "walk.onnx"
    with pytest.raises(kg.UnsupportedError, match="'sort'"):
        kg.export.onnx(policy_of(Sorting()), path)
    with pytest.raises(kg.ArgumentError, match="policy"):
        kg.export.onnx(kg.load("pendulum"), path)
    with pytest.raises(kg.ArgumentError, match=r"walk\.onnx"):
        kg.export.onnx(policy, tmp_path / "walk.policy")
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "kinegrad.export.onnx_graph")
    with pytest.raises(kg.UnsupportedError, match="pip install onnx"):
        kg.export.onnx(policy, path)
    assert not [*tmp_path.iterdir()]


def test_two_libraries_link_into_one_program(tmp_path):
    policies = {name: policy_of(Sorting(), k) for k, name in enumerate(["left", "right"])}
    folders = [kg.export.library(x, tmp_path / name, name=name) for name, x in policies.items()]
    (source := tmp_path / "both.c").write_text("""#include <stdio.h>
        #include "left.h"
        #include "right.h"
        int main(void) {
            double obs[8] = {0}, a[3], b[3];
            int health = left_act(left_create(), obs, a) | right_act(right_create(), obs, b);
            printf("%.9g %.9g", a[0], b[0]);
            return health;
        }\n""")
    whole = ["-Wl,--whole-archive", *tmp_path.glob("*/*.a"), "-Wl,--no-whole-archive"]
    program = c_programs.build(source, tmp_path / "run", *folders, flags=whole)
    printed = np.array(subprocess.check_output([program]).split(), float)
    np.testing.assert_allclose(printed, [x(np.zeros(8))[0] for x in policies.values()], atol=1e-5)
    example = c_programs.build(folders[0] / "example.c", tmp_path / "example", folders[0])
    assert subprocess.check_output([example], text=True).startswith("health 0")


def test_only_an_unedited_export_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # it needs no compiler
    policy, out = policy_of(MLP((4,), 3)), tmp_path / "new" / "out"

    def contents():
        return {path.name: path.read_bytes() for path in out.iterdir()}

    kg.export.library(policy, out, name="walk")
    first = contents()
    assert set(first) == {"walk.h", "libwalk.a", "example.c", "CMakeLists.txt"}
    kg.export.library(dataclasses.replace(policy, bounds=2 * policy.bounds), out, name="walk")
    assert contents()["libwalk.a"] != first["libwalk.a"]
    kg.export.library(policy, out, name="walk")
    assert contents() == first

    with pytest.raises(kg.ArgumentError, match=r"libwalk\.a, walk\.h"):
        kg.export.library(policy, out, name="run")
    for name in [*first, "notes.txt"]:
        edited = b"mine" if name.endswith(".a") else b"// mine\n" + first.get(name, b"")
        (out / name).write_bytes(edited)
        with pytest.raises(kg.ArgumentError, match=name):
            kg.export.library(policy, out, name="walk")
        assert contents() == first | {name: edited}
        (out / name).write_bytes(first.get(name, b""))
    with pytest.raises(kg.ArgumentError, match="is a file"):
        kg.export.library(policy, out / "notes.txt" / "deeper")
