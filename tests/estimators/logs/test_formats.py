"""What robots write, each made by its own library, gives the numbers that went in."""

import datetime
import json
import sys

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import scipy.io
from mcap.writer import Writer as McapWriter
from numpy.testing import assert_allclose
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

import kinegrad as kg
from kinegrad import sysid

TIME = np.arange(40) / 100
QPOS, EFFORT = np.c_[np.sin(TIME), np.cos(TIME)], np.c_[TIME + 1, -TIME]
EPOCH = 1_700_000_000 * 10**9  # [ns]
JOINT_STATE, IMU, FLOAT = (
    "sensor_msgs/msg/JointState",
    "sensor_msgs/msg/Imu",
    "std_msgs/msg/Float64",
)


def assert_is_the_run(log):
    assert_allclose(np.c_[log.time, log.qpos, log.torque], np.c_[TIME, QPOS, EFFORT], atol=1e-9)


def messages(store, imu_clock=0):
    """The joints come in either order. The IMU is 3 ms behind them, and the command is slow."""
    types, rng = store.types, np.random.default_rng(0)

    def header(stamp):
        fields = {
            "stamp": types["builtin_interfaces/msg/Time"](*divmod(stamp, 10**9)),
            "frame_id": "",
        }
        kind = types["std_msgs/msg/Header"]
        return kind(**fields, **{"seq": 0} if "seq" in kind.__dataclass_fields__ else {})

    for k in range(len(TIME)):
        stamp, order, late = EPOCH + k * 10**7, rng.permutation(2), 2 * 10**6
        names = [["shoulder", "elbow"][j] for j in order]
        state = types[JOINT_STATE](
            header(stamp), names, QPOS[k, order], np.zeros(0), EFFORT[k, order]
        )
        yield "/joint_states", stamp + late + int(rng.choice([-1, 0, 0, 1])) * 10**6, state
        vector, quat = types["geometry_msgs/msg/Vector3"], types["geometry_msgs/msg/Quaternion"]
        parts = quat(x=0.6, y=0.0, z=0.0, w=0.8), vector(1.0, 2.0, k), vector(0.0, 0.0, 9.8)
        stamp += 3 * 10**6
        imu = types[IMU](header(stamp + imu_clock), *(x for p in parts for x in (p, np.zeros(9))))
        yield "/imu/data", stamp + late, imu
        if k % 10 == 0:
            yield "/command", EPOCH + k * 10**7 + late, types[FLOAT](k)


def write_bag(folder, kind, **options):
    is_ros1 = kind.startswith("ros1")
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    encode = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    path, links = folder / {"ros1": "run.bag", "ros1 mcap": "run.mcap"}.get(kind, "run"), {}
    if kind == "ros1 mcap":
        with path.open("wb") as file:
            (writer := McapWriter(file)).start("ros1")
            for topic, time, x in messages(store):
                if topic not in links:
                    text = store.generate_msgdef(x.__msgtype__)[0].encode()
                    name = x.__msgtype__.replace("/msg", "")
                    schema = writer.register_schema(name, "ros1msg", text)
                    links[topic] = writer.register_channel(topic, "ros1", schema)
                writer.add_message(links[topic], time, bytes(encode(x, x.__msgtype__)), time)
            writer.finish()
        return path
    storage = rosbag2.StoragePlugin["MCAP" if "mcap" in kind else "SQLITE3"]
    writer = (
        rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=9, storage_plugin=storage)
    )
    with writer:
        for topic, time, x in messages(store, **options):
            if topic not in links:
                links[topic] = writer.add_connection(topic, x.__msgtype__, typestore=store)
            writer.write(links[topic], time, encode(x, x.__msgtype__))
    return next(path.glob("run*")) if kind.endswith("file") else path


@pytest.mark.parametrize("kind", ["ros1", "ros1 mcap", "db3", "db3 file", "mcap", "mcap file"])
def test_a_bag_gives_joints_by_name_and_any_field_on_its_own_clock(kind, tmp_path):
    log = sysid.read_log(path := write_bag(tmp_path, kind))
    assert log.qvel is None
    joined = (np.c_[x["shoulder"], x["elbow"]] for x in (log.qpos, log.torque))
    assert_allclose(np.c_[log.time, *joined], np.c_[TIME, QPOS, EFFORT], atol=1e-12)

    sensors = {"gyro": "/imu/data/angular_velocity", "attitude": "imu/data.orientation"}
    qpos = {"b": "/joint_states/elbow/position", "shoulder": "/joint_states"}
    log = sysid.read_log(path, qpos=qpos, sensors=sensors, ctrl="/command/data")
    assert (len(log.segments), log.notes) == (1, [])
    assert_allclose(log.time, np.c_[TIME, TIME + 0.003].ravel(), atol=1e-12)
    assert_allclose(np.c_[log.qpos["shoulder"], log.qpos["b"]][::2], QPOS)
    assert np.isnan(log.qpos["b"][1::2]).all()
    assert_allclose(log.sensors["attitude"][1], [0.8, 0.6, 0, 0])
    assert_allclose(log.sensors["gyro"][1::2, 2], range(40))
    assert_allclose(log.ctrl[:, 0], np.repeat([0, 10, 20, 30], 20))


def test_what_is_wrong_with_a_bag_is_named(tmp_path, monkeypatch):
    path = write_bag(tmp_path, "mcap file", imu_clock=-3600 * 10**9)
    with pytest.warns(kg.KinegradWarning, match="aligned by when they were recorded"):
        log = sysid.read_log(path, qpos="/joint_states", sensors="/imu/data/angular_velocity/z")
    assert_allclose(log.time[:3], [0, 0.003, 0.01])
    for columns, message in [
        ({"qpos": "/joints"}, "No topic called '/joints'"),
        ({"qpos": "/joint_states/positon"}, "No field called 'positon'"),
        ({"qpos": {"knee": "/joint_states"}}, "No joint called 'knee'"),
        ({"qvel": "/joint_states"}, "no values"),
        ({"sensors": "/imu/data"}, "Name one of its fields"),
        ({"rate": 100}, "their own times"),
    ]:
        with pytest.raises(kg.ArgumentError, match=message):
            sysid.read_log(path, **columns)
    monkeypatch.setitem(sys.modules, "mcap.reader", None)
    with pytest.raises(kg.FileError, match="pip install mcap"):
        sysid.read_log(path)


@pytest.mark.parametrize("suffix", ["bag", "db3", "mcap", "mat", "parquet", "xlsx", "npz"])
def test_a_damaged_or_absent_file_is_our_own_error(suffix, tmp_path):
    with pytest.raises(kg.FileError, match="Cannot read"):
        sysid.read_log(path := tmp_path / f"run.{suffix}")
    path.write_bytes(bytes(range(256)))
    with pytest.raises(kg.FileError, match="damaged"):
        sysid.read_log(path)


def test_mcap_of_json(tmp_path):
    with (path := tmp_path / "run.mcap").open("wb") as file:
        (writer := McapWriter(file)).start()
        channel = writer.register_channel(
            "arm", "json", writer.register_schema("Arm", "jsonschema", b"{}")
        )
        for k, (q, u) in enumerate(zip(QPOS.tolist(), EFFORT.tolist(), strict=True)):
            text = json.dumps({"q": q, "motors": [{"u": x} for x in u]})
            writer.add_message(channel, EPOCH + k * 10**7, text.encode(), 0)
        writer.finish()
    assert_is_the_run(
        sysid.read_log(path, qpos="arm.q", torque=["arm.motors[0].u", "arm.motors[1].u"])
    )


def test_mat_files_with_structures_and_matrices_either_way_up(tmp_path):
    run = {"time_ms": 1000 * TIME, "q": QPOS.T, "tau": EFFORT, "title": "bench"}
    scipy.io.savemat(path := tmp_path / "run.mat", {"run": run})
    assert_is_the_run(sysid.read_log(path, qpos="run.q", torque=["tau[0]", "tau[1]"]))
    scipy.io.savemat(path, {"data": np.c_[TIME, QPOS, EFFORT].T, "gain": 3})
    assert_is_the_run(sysid.read_log(path, time=0, qpos=[1, 2], torque=[3, 4]))
    scipy.io.savemat(path, {"t": TIME, "q": QPOS, "slow": TIME[::4], "u": EFFORT[::4]})
    log = sysid.read_log(path, time={"qpos": "t", "ctrl": "slow"}, qpos="q", ctrl="u")
    assert_allclose(np.c_[log.qpos, log.ctrl], np.c_[QPOS, np.repeat(EFFORT[::4], 4, 0)])
    with pytest.raises(kg.FileError, match=r"\[10, 40\] rows"):
        sysid.read_log(path, time="t", qpos="q", ctrl="u")


def test_parquet_with_lists_structures_and_time_stamps(tmp_path):
    stamps = pyarrow.array(EPOCH + np.arange(40) * 10**7, pyarrow.timestamp("ns", "UTC"))
    motors = [{"a": a, "b": b} for a, b in EFFORT]
    table = {
        "time": stamps,
        "q [deg]": np.degrees(QPOS).tolist(),
        "tau": motors,
        "task": ["x"] * 40,
    }
    pyarrow.parquet.write_table(pyarrow.table(table), path := tmp_path / "run.parquet")
    assert_is_the_run(sysid.read_log(path, qpos="q", torque=["tau.a", "tau.b"]))
    with pytest.raises(kg.FileError, match="array of numbers"):
        sysid.read_log(path, qpos="task")


def test_a_workbook_with_a_title_units_dates_and_several_sheets(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "run.xlsx"
    book.active.append(["Notes on the time of day"])
    sheet, start = book.create_sheet("Run 1"), datetime.datetime(2024, 3, 1)
    for row in (
        ["Bench 3"],
        [],
        ["Time", "q1", "q2", "u1", "u2"],
        [None, "deg", "deg", "N m", "N m"],
    ):
        sheet.append(row)
    for t, *row in np.c_[TIME, np.degrees(QPOS), EFFORT].tolist():
        sheet.append([start + datetime.timedelta(seconds=t), *row])
    book.save(path)
    assert_is_the_run(sysid.read_log(path, qpos=["q1", "q2"], torque=["u1", "u2"]))
    assert_is_the_run(sysid.read_log(path, time=0, qpos=[1, 2], torque=[3, 4]))
    book.copy_worksheet(sheet).title = "Run 2"
    book.save(path)
    with pytest.raises(kg.FileError, match=r"Run 1, Run 2\. Give sheet="):
        sysid.read_log(path, qpos="q1")
    assert_is_the_run(sysid.read_log(path, qpos=["q1", "q2"], torque=["u1", "u2"], sheet="Run 2"))


def test_plotjugglers_interleaved_topics(tmp_path):
    rows = [
        (t, f"{q},{u},,") for t, (q, u) in zip(TIME, np.c_[QPOS[:, 0], EFFORT[:, 0]], strict=True)
    ]
    rows += [(t + 1e-5, f",,{t},") for t in TIME[2::2]] + [(t + 0.005, ",,,12") for t in TIME[::9]]
    lines = [
        "__time,/js/a/position,/js/a/effort,/cmd/data,/battery",
        *(f"{t},{x}" for t, x in sorted(rows)),
    ]
    (path := tmp_path / "run.csv").write_text("\n".join(lines))
    log = sysid.read_log(path, qpos="/js/a/position", torque="/js/a/effort")
    assert_allclose(np.c_[log.time, log.qpos, log.torque], np.c_[TIME, QPOS[:, 0], EFFORT[:, 0]])
    log = sysid.read_log(path, qpos="/js/a/position", ctrl="/cmd/data")
    measured = np.isfinite(log.qpos[:, 0])
    assert (len(log.segments), log.time[0]) == (1, 0.02001)  # with the first command
    assert_allclose(log.qpos[measured, 0], QPOS[3:, 0])
    assert_allclose(log.ctrl[measured, 0], np.repeat(TIME[2::2], 2)[:-1])


def test_a_torque_that_drops_out_is_not_held():
    qpos, torque = np.repeat(QPOS[:, 0], 2), np.repeat(EFFORT[:, 0], 2)
    qpos[::2] = torque[1::2] = torque[20:60] = np.nan
    with pytest.warns(kg.KinegradWarning, match="an input is missing"):
        assert len(sysid.Log(np.arange(80), qpos, torque=torque).segments) == 2


def test_a_file_with_no_time_takes_a_rate(tmp_path):
    np.savetxt(path := tmp_path / "run.csv", np.c_[QPOS, EFFORT], delimiter=",", header="a,b,u,v")
    assert_is_the_run(sysid.read_log(path, rate=100, qpos=["a", "b"], torque=["u", "v"]))
    assert_is_the_run(sysid.read_log(path, rate=100, qpos=[0, 1], torque=[2, 3]))
    assert_allclose(sysid.read_log(path, rate=100, qpos="b").qpos, QPOS[:, 1:])
    with pytest.raises(kg.FileError, match="give its rate"):
        sysid.read_log(path, qpos=["a", "b"])


def test_motors_with_gears_and_a_coupling_do_the_joints_work():
    gear, zero = np.array([[45.0, 0], [32, -30]]), np.array([0.5, -1])
    angles, torques = (QPOS - zero) @ gear.T, EFFORT @ np.linalg.inv(gear)
    log = sysid.Log(TIME, angles, angles, torque=torques, gear=gear, zero=zero)
    assert_is_the_run(log)
    assert_allclose(np.sum(log.qvel * log.torque, 1), np.sum(angles * torques, 1))
    by_name = {"gear": {"a": 45, "b": {"a": 32, "b": -30}}, "zero": {"a": 0.5, "b": -1}}
    named = {
        "qpos": {"b": angles[:, 1], "a": angles[:, 0]},
        "torque": dict(zip("ab", torques.T, strict=True)),
    }
    log = sysid.Log(TIME, **named, **by_name)
    assert_allclose(
        np.c_[log.qpos["a"], log.qpos["b"], log.torque["a"]], np.c_[QPOS, EFFORT[:, 0]], atol=1e-12
    )
    for signals, given, message in [
        ({"qpos": angles}, [1, 2, 3], "2 motors are logged"),
        ({"qpos": angles}, [1, 0], "singular"),
        (named, [1, 2], "dictionary by joint"),
        (named, {"c": 2}, "No logged joint called 'c'"),
    ]:
        with pytest.raises(kg.ArgumentError, match=message):
            sysid.Log(TIME, **signals, gear=given)
