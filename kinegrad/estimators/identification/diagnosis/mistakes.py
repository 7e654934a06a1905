"""The usual mistakes in a log, each with the change of the data that would undo it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kinegrad.dynamics.model.enums import JointType, Sensor
from kinegrad.dynamics.model.structure import Structure
from kinegrad.estimators import signals
from kinegrad.estimators.identification.multiple_shooting.initial_states import measured_coordinates
from kinegrad.estimators.logs.tracks import Dataset, Track

_SUSPECTS = 3  # the joints with the worst misfit, whose columns are tried one by one
_RATIOS = (1.5, 2.2, 3.3, 5, 7.5, 11, 17, 25, 38, 57, 85, 130, 200)
_OFFSETS = (-np.pi / 2, np.pi / 2, np.pi, -2.4, -0.8, -0.35, 0.35, 0.8, 2.4)  # [rad]
_DELAYS = (-0.1, -0.04, -0.015, 0.008, 0.02, 0.04, 0.07, 0.12, 0.2)  # [s]
_TIME_UNITS = {1e3: "milliseconds", 1e6: "microseconds", 1 / 60: "minutes", 1e-3: "kiloseconds"}


class Mistake(NamedTuple):
    kind: str
    describe: Callable[[float], str]  # with this amount
    undo: Callable[[float, Track], Track]
    amounts: Sequence[float] = (1.0,)  # with several, the best amount may also lie between them

    def undone(self, data: Dataset, amount: float) -> Dataset:
        return data._replace(tracks=[self.undo(amount, track) for track in data.tracks])


class _Columns(NamedTuple):
    """Some channels and some inputs."""

    channels: tuple[int, ...] = ()
    inputs: tuple[int, ...] = ()


class _JointColumns(NamedTuple):
    position: tuple[int, ...]
    velocity: tuple[int, ...]
    inputs: tuple[int, ...]
    is_hinge: bool


def _joint_columns(s: Structure, data: Dataset) -> dict[int, _JointColumns]:
    """The columns of each hinge and slide that has a channel, by its dof."""
    coordinates, joints = measured_coordinates(s, data), {}
    for joint in np.flatnonzero(np.isin(s.jnt_type, (JointType.HINGE, JointType.SLIDE))):
        dof = int(s.jnt_dofadr[joint])
        drives = np.eye(s.nv)[dof] if data.by_torque else s.dof_actuators[dof]
        masks = coordinates == s.jnt_qposadr[joint], coordinates == s.nq + dof, drives
        position, velocity, inputs = (tuple(np.flatnonzero(x).tolist()) for x in masks)
        if position or velocity:
            joints[dof] = _JointColumns(
                position, velocity, inputs, s.jnt_type[joint] == JointType.HINGE
            )
    return joints


def _scaled(columns: _Columns, factor: float, track: Track) -> Track:
    """With the channels divided by `factor`, and the inputs multiplied, as behind a gear."""
    measured, inputs = track.measured.copy(), track.inputs.copy()
    measured[:, columns.channels] /= factor
    inputs[:, columns.inputs] *= factor
    return dataclasses.replace(track, measured=measured, inputs=inputs)


def _shifted(channels: tuple[int, ...], offset: float, track: Track) -> Track:
    measured = track.measured - offset * np.isin(range(track.measured.shape[1]), channels)
    return dataclasses.replace(track, measured=measured)


def _moved(source: _Columns, target: _Columns, _: float, track: Track) -> Track:
    measured, inputs = track.measured.copy(), track.inputs.copy()
    measured[:, target.channels] = measured[:, source.channels]
    inputs[:, target.inputs] = inputs[:, source.inputs]
    return dataclasses.replace(track, measured=measured, inputs=inputs)


def _delayed(delay: float, track: Track) -> Track:
    inputs = track.inputs.copy()
    for rows in track.segments:
        for x in inputs[rows].T:
            x[:] = np.interp(track.time[rows] - delay, track.time[rows], x)
    return dataclasses.replace(track, inputs=inputs)


def _retimed(per_second: float, _: float, track: Track) -> Track:
    return dataclasses.replace(track, time=track.time / per_second)


class Catalogue:
    """Lists the mistakes that these data may hold, the simplest first."""

    def __init__(
        self, s: Structure, data: Dataset, dof_misfit: Callable[[int, Sequence[int]], float]
    ) -> None:
        """dof_misfit: from a joint's dof and channels to how poorly it is explained."""
        self._s, self._data, joints = s, data, _joint_columns(s, data)
        self._joints = list(joints.values())
        worst = sorted(
            joints, key=lambda k: -dof_misfit(k, joints[k].position + joints[k].velocity)
        )
        self._suspects = [joints[k] for k in sorted(worst[:_SUSPECTS])]
        self._input_names = signals.labels(s, "torque" if data.by_torque else "ctrl")
        used = np.any([track.inputs.any(0) for track in data.tracks], 0)
        self._inputs = tuple(np.flatnonzero(used).tolist())
        by_signal = itertools.groupby(enumerate(data.names), lambda x: x[1].partition("[")[0])
        others = (tuple(k for k, _ in group if k not in data.quaternions) for _, group in by_signal)
        self._signals = [channels for channels in others if channels]

    def __iter__(self) -> Iterator[Mistake]:
        for per_second, unit in _TIME_UNITS.items():
            text = f"the time unit is {unit}, and not seconds"
            yield Mistake("time", _constant(text), functools.partial(_retimed, per_second))
        yield from self._units()
        yield from self._signs()
        yield from self._swaps()
        for joint in self._suspects:
            if joint.position and joint.is_hinge:
                name = self._name(_Columns(joint.position))
                undo = functools.partial(_shifted, joint.position)
                yield Mistake("offset", functools.partial(_offset_text, name), undo, _OFFSETS)
        if self._inputs:
            yield Mistake("delay", _delay_text, _delayed, _DELAYS)
        yield from self._gears()

    def _name(self, columns: _Columns) -> str:
        names = [self._data.names[k] for k in columns.channels]
        names += [self._input_names[k] for k in columns.inputs]
        whole = dict.fromkeys(name.partition("[")[0] for name in names)
        return " and ".join(names if len(names) <= 3 else whole)

    def _groups(self, *groups: _Columns) -> Iterator[_Columns]:
        """These without the inputs that are never used, and then without repeats."""
        used = (x._replace(inputs=tuple(k for k in x.inputs if k in self._inputs)) for x in groups)
        return (x for x in dict.fromkeys(used) if any(x))

    def _scaling(self, kind: str, text: str, factor: float, *groups: _Columns) -> Iterator[Mistake]:
        for x in self._groups(*groups):
            undo = functools.partial(_scaled, x)
            yield Mistake(kind, _constant(text.format(self._name(x))), undo, (factor,))

    def _units(self) -> Iterator[Mistake]:
        s, data, hinges = self._s, self._data, [x for x in self._joints if x.is_hinge]
        angles = tuple(k for x in hinges for k in x.position)
        rates = tuple(k for x in hinges for k in x.velocity)
        gyros = [
            signals.element_names(s, "sensor")[k]
            for k in data.sensors
            if s.sensor_type[k] == Sensor.GYRO
        ]
        gyro = tuple(k for k, name in enumerate(data.names) if name.partition("[")[0] in gyros)
        each = (x.position + x.velocity for x in self._suspects if x.is_hinge)
        groups = map(_Columns, (angles + rates + gyro, angles, rates, gyro, *each))
        yield from self._scaling(
            "unit", "the unit of {} is degrees, and not radians", 180 / np.pi, *groups
        )
        yield from self._scaling("unit", "the unit of {} is rpm", 30 / np.pi, _Columns(rates))
        lengths = tuple(
            k for x in self._signals for k in x if data.outputs[k] < s.nq and k not in angles
        )
        speeds = tuple(k for x in self._joints if not x.is_hinge for k in x.velocity)
        groups = map(_Columns, (lengths + speeds, lengths))
        yield from self._scaling(
            "unit", "the unit of {} is millimetres, and not metres", 1e3, *groups
        )

    def _signs(self) -> Iterator[Mistake]:
        groups = []
        for x in self._suspects:
            motion = x.position + x.velocity
            groups += [_Columns(motion), _Columns((), x.inputs), _Columns(motion, x.inputs)]
            groups += [_Columns(x.position), _Columns(x.velocity)]
        groups += [_Columns((), self._inputs), *map(_Columns, self._signals)]
        groups += [_Columns((k,)) for x in self._signals if len(x) <= 3 for k in x]
        yield from self._scaling("sign", "the sign of {} is flipped", -1.0, *groups)

    def _swaps(self) -> Iterator[Mistake]:
        pairs = []
        for a, b in itertools.combinations(self._joints, 2):
            if a in self._suspects or b in self._suspects:
                motions = [x.position + x.velocity for x in (a, b)]
                pairs += [
                    tuple(map(_Columns, motions)),
                    (_Columns((), a.inputs), _Columns((), b.inputs)),
                ]
                pairs += [(_Columns(motions[0], a.inputs), _Columns(motions[1], b.inputs))]
        for first, second in dict.fromkeys(pairs):
            if any(first) and [*map(len, first)] == [*map(len, second)]:
                text = f"the columns of {self._name(first)} are swapped with {self._name(second)}"
                there = _Columns(first.channels + second.channels, first.inputs + second.inputs)
                back = _Columns(second.channels + first.channels, second.inputs + first.inputs)
                yield Mistake("swap", _constant(text), functools.partial(_moved, there, back))
        for quat in self._data.quaternions:
            source, target = _Columns(tuple(np.roll(quat, 1))), _Columns(tuple(quat))
            text = f"the columns of {self._name(target)} are swapped: w is last, and must be first"
            yield Mistake("swap", _constant(text), functools.partial(_moved, source, target))

    def _gears(self) -> Iterator[Mistake]:
        each = [_Columns(x.position + x.velocity, x.inputs) for x in self._suspects]
        whole = _Columns(
            tuple(k for x in self._joints for k in x.position + x.velocity), self._inputs
        )
        groups = [
            y for x in (whole, *each) for y in (_Columns(x.channels), _Columns((), x.inputs), x)
        ]
        for x in self._groups(*groups):
            lower = [1 / ratio for ratio in _RATIOS[: 3 if x.channels else None]]
            describe = functools.partial(_gear_text, self._name(x), x)
            yield Mistake("gear", describe, functools.partial(_scaled, x), (*lower, *_RATIOS))


def _constant(text: str) -> Callable[[float], str]:
    return lambda _: text


def _offset_text(name: str, offset: float) -> str:
    return f"the zero of {name} is off, by an offset of about {np.degrees(offset):+.0f}°"


def _delay_text(delay: float) -> str:
    if delay < 0:
        return f"the inputs were logged with a delay of about {-1000 * delay:.0f} ms"
    return f"the inputs act after a delay of about {1000 * delay:.0f} ms, which sysid.delay() fits"


def _gear_text(name: str, columns: _Columns, ratio: float) -> str:
    if all(columns):
        return f"{name} were logged at the motor, with a gear ratio of about {ratio:.3g}"
    too = "large" if (ratio > 1) == bool(columns.channels) else "small"
    factor = max(ratio, 1 / ratio)
    return f"the scale of {name} is about {factor:.3g} times too {too}, as with a gear ratio"
