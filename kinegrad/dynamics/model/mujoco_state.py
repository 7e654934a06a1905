"""The parts of MuJoCo's `mjtState` that a `State` carries in another form, or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from kinegrad.dynamics.model.structure import Structure

_STATE_NAMES = {
    int(bit): name.partition("_")[2] for name, bit in mujoco.mjtState.__members__.items()
}
_CARRIED_STATE = (
    *("TIME", "QPOS", "QVEL", "ACT", "WARMSTART", "CTRL", "QFRC_APPLIED", "XFRC_APPLIED"),
    *("EQ_ACTIVE", "MOCAP_POS", "MOCAP_QUAT", "HISTORY"),
)


def unsupported_state(data: Any) -> list[str]:
    """One sentence for each part of `mjtState` that an MjData uses and a `State` lacks."""
    if not isinstance(data, mujoco.MjData):
        return []
    m, problems = data.model, []
    used = {"USERDATA": data.userdata.any()}
    for bit in (1 << k for k in range(int(mujoco.mjtState.mjNSTATE))):
        word = _STATE_NAMES[bit]
        if word not in _CARRIED_STATE and used.get(word, mujoco.mj_stateSize(m, bit)):
            problems.append(
                f"A State cannot carry the {word.lower()} part of this MjData (mjSTATE_{word}). "
                "To leave it out, give the other fields to sys.state(qpos=data.qpos, ...)."
            )
    return problems


def delay_lines(s: Structure, data: Any) -> Iterator[np.ndarray]:
    """Each line, from a ring buffer of two numbers of its own, the times and then the samples."""
    for (kind, k), (start, stop, count) in s.delay_lines.items():
        buffer = np.asarray(data.history)[s.tables[f"{kind}_historyadr"][k] + 2 :]
        samples = buffer[count:][: stop - start].reshape(count, -1)
        yield samples[np.argsort(-buffer[:count])].ravel()
