"""Policy files: each stored version, and every way in which a file or a save can be bad."""

import errno
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from toy_tasks import best_policy

import kinegrad as kg
from kinegrad import apg

STORED = Path(__file__).parents[1] / "fixtures" / "point_mass_v1.policy"
OBS = np.random.default_rng(0).uniform(-0.7, 0.7, (3, 5, 2))


def test_version_1_acts_as_its_format_says_in_both_precisions():
    file, policy = np.load(STORED), apg.load_policy(STORED)
    x = np.clip((OBS - file["mean"]) / np.sqrt(file["variance"] + 1e-6), -10, 10)
    x = x @ file["weights/params/Dense_0/kernel"] + file["weights/params/Dense_0/bias"]
    x = np.where(x > 0, x, np.expm1(x))
    x = x @ file["weights/params/Dense_1/kernel"] + file["weights/params/Dense_1/bias"]
    np.testing.assert_allclose(policy(OBS), np.tanh(x), atol=1e-6)
    np.testing.assert_allclose(policy(OBS)[0], best_policy(OBS[0].T).T, atol=0.1)
    with jax.enable_x64(False):
        single = apg.load_policy(STORED)(OBS.tolist())
    np.testing.assert_array_equal(single, policy(OBS))
    with pytest.raises(kg.ArgumentError, match=r"obs has shape \(3,\), but this policy needs"):
        policy(np.zeros(3))


def test_version_2_reads_the_leading_entries_of_each_frame_and_keeps_its_history():
    path = STORED.with_name("point_mass_v2.policy")
    file, policy = np.load(path), apg.load_policy(path)
    assert (policy.history, policy.frame_size, policy.inputs) == (3, 2, 1)
    frames, memory = OBS.swapaxes(0, 1), policy.init()
    for k, frame in enumerate(frames):
        latest = frames[[k, max(k - 1, 0), max(k - 2, 0)]]
        x = (latest[..., 0].T - file["mean"]) / np.sqrt(file["variance"] + 1e-6)
        x = x @ file["weights/params/Dense_0/kernel"] + file["weights/params/Dense_0/bias"]
        x = np.where(x > 0, x, np.expm1(x))
        x = x @ file["weights/params/Dense_1/kernel"] + file["weights/params/Dense_1/bias"]
        action, memory = policy.step(memory, frame)
        np.testing.assert_allclose(action, np.tanh(x), atol=1e-5)
        np.testing.assert_allclose(policy(np.hstack(latest)), action, atol=1e-6)
    with pytest.raises(kg.ArgumentError, match=r"last 3 observations.*policy\.step"):
        policy(frames[0])
    with pytest.raises(kg.ArgumentError, match=r"obs has shape \(6,\)"):
        policy.step(policy.init(), np.zeros(6))


def rewritten(path, header=None, **changes):
    arrays = dict(np.load(STORED)) | changes
    text = json.dumps(json.loads(arrays["header.json"].tobytes()) | (header or {}))
    arrays["header.json"] = np.frombuffer(text.encode(), np.uint8)
    with path.open("wb") as file:
        np.savez(file, **{name: x for name, x in arrays.items() if x is not None})


BAD_FILES = {
    "Cannot read": lambda path: None,
    "not a kinegrad policy": lambda path: path.write_bytes(pickle.dumps({"weights": 1})),
    "truncated or damaged": lambda path: rewritten(path, mean=np.array([{}, {}])),
    "version 3 of the policy format": lambda path: rewritten(path, {"version": 3}),
    "damaged policy file": lambda path: rewritten(path, {"version": 2, "history": 3}),
    "its parts do not fit": lambda path: rewritten(path, {"version": 2, "history": 0}),
    "do not fit together": lambda path: rewritten(path, variance=np.ones(3)),
    "damaged policy": lambda path: rewritten(path, mean=np.array([np.nan, 0])),
    "is a damaged": lambda path: rewritten(path, {"network": None}),
    "lacks 'weights": lambda path: rewritten(path, **{"weights/params/Dense_0/bias": None}),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named(message, tmp_path):
    BAD_FILES[message](path := tmp_path / "bad.policy")
    with pytest.raises(kg.FileError, match=message):
        apg.load_policy(path)


def test_a_cut_or_a_flipped_byte_never_gives_other_actions(tmp_path):
    whole, path, expected = STORED.read_bytes(), tmp_path / "p", apg.load_policy(STORED)(OBS)
    refused = 0
    for place in range(0, len(whole), 29):
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(apg.load_policy(path)(OBS), expected)
            except kg.FileError:
                refused += 1
    assert refused > 1.5 * len(whole) / 29


def test_a_failed_save_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    policy = apg.load_policy(STORED)
    before = policy.save(path := tmp_path / "né e.policy").read_bytes()
    np.testing.assert_array_equal(apg.load_policy(path)(OBS), policy(OBS))
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        policy.save(path)
    assert (path.read_bytes(), [*tmp_path.iterdir()]) == (before, [path])
