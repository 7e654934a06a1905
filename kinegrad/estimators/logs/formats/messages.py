"""Takes signals from the messages of a recording, by paths such as `/imu/angular_velocity/z`."""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kinegrad import checks
from kinegrad.errors import FileError
from kinegrad.estimators.logs.formats.recordings import Recording, open_recording
from kinegrad.estimators.logs.formats.series import Series, listed

_JOINT_STATE = {"qpos": "position", "qvel": "velocity", "torque": "effort"}
_MAX_LATENCY = 10**9  # [ns]: topics whose stamps disagree by more have different clocks
Pieces = list[Series] | dict[str, list[Series]]  # of one signal: in order, or by name


class _Field(NamedTuple):
    topic: str
    steps: tuple[str, ...]

    def __str__(self) -> str:
        return "/".join([self.topic, *self.steps])


class _Samples:
    """The numbers that one field, or one joint in it, holds in each message that has any."""

    def __init__(self) -> None:
        self.messages, self.values, self.widths = array("q"), array("d"), set[int]()

    def add(self, message: int, values: list[float]) -> None:
        self.messages.append(message)
        self.values.extend(values)
        self.widths.add(len(values))


def read_messages(path: Path, named: dict[str, Any]) -> tuple[dict[str, Pieces], list[str]]:
    """The signals, and notes. With none named, they are those that the `JointState` topic fills."""
    with open_recording(path) as recording:
        asked = named or dict.fromkeys(_JOINT_STATE, _joint_states(path, recording))
        fields = {
            (kind, name): [_field(path, recording, kind, x) for x in listed(kind, columns)]
            for kind, given in asked.items()
            for name, columns in (given.items() if isinstance(given, Mapping) else [(None, given)])
        }
        series, problems, notes = _extract(path, recording, {x for y in fields.values() for x in y})
    signals: dict[str, Any] = {}
    for (kind, name), group in fields.items():
        for field in group:
            parts = series[field]
            if not named and kind != "qpos":  # drivers fill what they do not measure with 0 or NaN
                parts = {k: x for k, x in parts.items() if np.nan_to_num(x.values).any()}
            elif not parts:
                raise FileError(f"'{path}', {field}: {problems.get(field, 'It has no values.')}")
            if name is not None and None not in parts:
                if name not in parts:
                    problem = checks.unknown_name("joint", name, map(str, parts))
                    raise FileError(f"'{path}', {field}: {problem}")
                parts = {name: parts[name]}
            for joint, part in parts.items():
                signals.setdefault(kind, {}).setdefault(name or joint, []).append(part)
    for kind, pieces in signals.items():
        if None in pieces and len(pieces) > 1:
            raise FileError(
                f"'{path}': only some fields of {kind} name their joints. Name them all."
            )
    return {kind: pieces.get(None, pieces) for kind, pieces in signals.items()}, notes


def _joint_states(path: Path, recording: Recording) -> str:
    topics = [k for k, kind in recording.topics.items() if kind.endswith("/JointState")]
    if len(topics) != 1 and "/joint_states" not in topics:
        raise FileError(
            f"'{path}' has {len(topics)} topics of JointState, so name each signal's topic or "
            f"field. The topics are: {', '.join(recording.topics)}."
        )
    return topics[0] if len(topics) == 1 else "/joint_states"


def _field(path: Path, recording: Recording, kind: str, column: str | int) -> _Field:
    text = str(column).lstrip("/")
    topics = [
        x for x in recording.topics if re.match(re.escape(x.lstrip("/")) + r"($|[/.:])", text)
    ]
    if not topics:
        raise FileError(f"'{path}': {checks.unknown_name('topic', column, recording.topics)}")
    topic = max(topics, key=len)
    steps = re.findall(r"[^/.:\[\]]+", text[len(topic.lstrip("/")) :])
    if not steps and kind in _JOINT_STATE and recording.topics[topic].endswith("/JointState"):
        steps = [_JOINT_STATE[kind]]
    return _Field(topic, tuple(steps))


def _extract(
    path: Path, recording: Recording, fields: set[_Field]
) -> tuple[dict[_Field, dict[str | None, Series]], dict[_Field, str], list[str]]:
    """Each field's series by joint, why a field was not found in some message, and notes."""
    samples: dict[_Field, dict[str | None, _Samples]] = {x: defaultdict(_Samples) for x in fields}
    by_topic = {x.topic: [y for y in fields if y.topic == x.topic] for x in fields}
    times, problems = {topic: array("q") for topic in sorted(by_topic)}, {}
    for topic, received, message in recording.messages(by_topic):
        for field in by_topic[topic]:
            try:
                for joint, values in _values(message, field.steps).items():
                    samples[field][joint].add(len(times[topic]) // 2, values)
            except LookupError as error:
                problems[field] = error.args[0]
        times[topic].extend((received, _stamp(message)))
    clocks, notes = _clocks({k: np.reshape(x, (-1, 2)) for k, x in times.items() if x})

    def series(field: _Field, x: _Samples) -> Series:
        if len(x.widths) > 1:
            raise FileError(f"'{path}', {field} has {sorted(x.widths)} numbers in turn. Index it.")
        values = np.reshape(x.values, (len(x.messages), -1))
        return Series(values, None, clocks[field.topic][x.messages])

    found = {k: {j: series(k, x) for j, x in joints.items()} for k, joints in samples.items()}
    return found, problems, notes


def _members(value: Any) -> dict[str, Any]:
    """The fields of a message, which is a dictionary if it was JSON."""
    if isinstance(value, dict):
        return value
    return {k: getattr(value, k) for k in getattr(value, "__dataclass_fields__", ()) if k[0] != "_"}


def _values(value: Any, steps: tuple[str, ...]) -> dict[str | None, list[float]]:
    """The numbers at a path. They go by joint if the message names one for each of them."""
    joints, chosen = list[str](), None
    for step in steps:
        members = _members(value)
        names = members.get("name", members.get("joint_names"))
        joints = names if isinstance(names, list) else joints
        if step in members:
            value = members[step]
        elif step in joints:
            chosen = step
        elif step.isdecimal() and isinstance(value, list | np.ndarray) and int(step) < len(value):
            value = value[int(step)]
        else:
            raise LookupError(str(checks.unknown_name("field", step, [*members, *joints])))
    if joints and isinstance(value, list | np.ndarray) and len(value) == len(joints):
        by_joint: dict[str | None, Any] = dict(zip(joints, map(_numbers, value), strict=True))
        return by_joint if chosen is None else {None: by_joint[chosen]}
    if chosen is not None:
        raise LookupError(f"It has no value for '{chosen}'.")
    return {None: numbers} if (numbers := _numbers(value)) else {}


def _numbers(value: Any) -> list[float]:
    """All the numbers in a field. A quaternion's are put in MuJoCo's order, with w first."""
    if value is None or isinstance(value, int | float | np.number | np.bool_):
        return [np.nan if value is None else float(value)]
    if isinstance(value, list | np.ndarray):
        return [x for item in value for x in _numbers(item)]
    if not (members := _members(value)):
        raise LookupError("It holds text, and not numbers.")
    if "header" in members or "layout" in members:
        raise LookupError(f"Name one of its fields: {', '.join(members)}.")
    order = [k for k in "wxyz" if k in members] if members.keys() <= set("wxyz") else members
    return [x for name in order for x in _numbers(members[name])]


def _stamp(message: Any) -> int:
    """The time in a message's header [ns], or 0 if it has none."""
    stamp = _members(_members(_members(message).get("header")).get("stamp"))
    return int(stamp.get("sec", 0) * 10**9 + stamp.get("nanosec", stamp.get("nsec", 0)))


def _clocks(times: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Each topic's times [s] from the first message, on the clock of the busiest topic's stamps.

    times: for each topic, (messages, 2) [ns]: when each was recorded, and its stamp. A stamp says
        when a sample was taken. A topic without them is taken to arrive as late as that one does.
    """
    stamped = {k: x for k, x in times.items() if x[1:, 1].all() and np.ptp(x[:, 1])}
    latency = {k: int(np.median(x[:, 0] - x[:, 1])) for k, x in stamped.items()}
    reference = max(stamped, key=lambda topic: len(stamped[topic]), default="")
    usual, clocks, notes = latency.get(reference, 0), {}, []
    for topic, x in times.items():
        clocks[topic] = x[:, 1] if topic in stamped else x[:, 0] - usual
        if abs(offset := latency.get(topic, usual) - usual) > _MAX_LATENCY:
            clocks[topic] = clocks[topic] + offset
            notes.append(
                f"The stamps of {topic} are {offset / 1e9:.3g} s behind those of {reference}, so "
                "the two were aligned by when they were recorded."
            )
    origin = min((x.min() for x in clocks.values()), default=0)
    return {topic: (x - origin) / 1e9 for topic, x in clocks.items()}, notes
