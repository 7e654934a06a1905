"""Every way of saving one table gives its numbers, or an error that names the line."""

import contextlib
import warnings

import numpy as np
import pytest

import kinegrad as kg
from kinegrad import sysid

TABLE = np.array([[0, 1.5, -0.25, 1e-5], [0.25, 1.125, 2, 1200.5], [0.5, -3, 0.5, 7]])
ROWS = ["0,1.5,-0.25,1e-5", "0.25,1.125,2,1200.5", "0.5,-3,0.5,7"]
CLEAN = "\n".join(["time,q1,q2,u", *ROWS, ""])
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
COLUMNS = {"qpos": ["q1", "q2"], "ctrl": ["u"]}


def timed(header, times, separator=","):
    rows = [
        time + row[row.index(",") :].replace(",", separator)
        for time, row in zip(times, ROWS, strict=True)
    ]
    return "\n".join([separator.join([header, "q1", "q2", "u"]), *rows])


DATES = ["2024-03-01T23:59:59.75Z", "2024-03-02T01:00:00+01:00", "2024-03-02T00:00:00.250000000Z"]
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "  " + CLEAN.replace(",", "   "),
    "decimal commas": EUROPEAN,
    "decimal commas and spaces": EUROPEAN.replace(";", " "),
    "quoted decimal commas": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands": EUROPEAN.replace("1200,5", "1.200,5"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "Windows title": ("Prüfstand 3\n" + CLEAN).encode("cp1252"),
    "titles": "Run 7, time q1 q2 u\nrate,250\n\n# note\n"
    + CLEAN.replace("\n0.5", "\n,,,\n% x\n\n0.5"),
    "commented header": "# saved by NumPy\n# " + CLEAN.replace(",", " "),
    "case and padding": CLEAN.replace("time,q1,q2,u", ' TIME , "Q1",q2 ,U').replace(
        ",-", " , \u2212"
    ),
    "extra columns": "\n".join(f'"a, b",{row},' for row in CLEAN.splitlines()),
    "line break in a cell": "\n".join(f'{row},"a, ""b""\n\nc"' for row in CLEAN.splitlines()),
    "stray quotes": '"5 in. arm\n' + "\n".join(f'{row},5"x' for row in CLEAN.splitlines()),
    "joined files": CLEAN.replace("\n0.5", "\ntime,q1,q2,u\n0.5"),
    "unit in brackets": timed("Time [ms]", ["0", "250", "500"], " "),
    "unit as a suffix": timed("time_us", ["0", "250000", "500000"]),
    "row of units": timed("time", ["0", "250", "500"]).replace("u\n", "u\nms,rad,rad,Nm\n"),
    "millimetres": "time,q1 (mm),q2,u\n0,1500,-0.25,1e-5\n0.25,1125,2,1200.5\n0.5,-3000,0.5,7\n",
    "dates": timed("time", DATES),
    "dates under units": timed("time", DATES).replace("u\n", "u\n,rad,rad,Nm\n"),
    "dates with spaces": timed("time", [date.replace("T", " ") for date in DATES], " "),
}


def read(tmp_path, contents, **options):
    path = tmp_path / "run.csv"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return sysid.read_log(path, **options or COLUMNS)


def assert_is_the_table(log):
    np.testing.assert_array_equal(np.c_[log.time, log.qpos, log.ctrl], TABLE)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_result(form, tmp_path):
    assert_is_the_table(read(tmp_path, FORMS[form]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_symbols_of_units_are_read_in_each_encoding(encoding, tmp_path):
    text = "time [µs],q1 (°)\r\n0,90\r\n250000,180\r\n"
    log = read(tmp_path, text.encode(encoding), qpos="q1")
    np.testing.assert_allclose(np.c_[log.time, log.qpos], [[0, np.pi / 2], [0.25, np.pi]])


@pytest.mark.parametrize(
    "header",
    [
        "time [ms],q [deg],v [deg/s]",
        "Run 7,,\nt_ms,q°,v_deg/s",
        "# t/ms,q in degrees,v °/s",
        "t,q,v\nms,deg,deg/s\n",
        "[ms],[°],[dps]",
        '"t\n(ms)","q\n(deg)",v_deg_s',
    ],
)
def test_units_count_when_columns_go_by_number(header, tmp_path):
    log = read(tmp_path, f"{header}\n0,90,180\n10,90,180\n", time=0, qpos=1, qvel=2)
    np.testing.assert_allclose([log.time[1], *log.qpos[0], *log.qvel[0]], [0.01, np.pi / 2, np.pi])


def test_columns_by_number_by_convention_by_joint_and_from_an_archive(tmp_path):
    assert_is_the_table(read(tmp_path, "\n".join(ROWS), time=0, qpos=[1, 2], ctrl=3))
    assert_is_the_table(read(tmp_path, CLEAN, time=0, qpos=[1, 2], ctrl=3))
    assert_is_the_table(
        read(tmp_path, CLEAN.replace("q1,q2,u", "qpos_9,qpos_10,ctrl"), time="time")
    )
    assert read(tmp_path, CLEAN, qpos={"elbow": "q2"}).qpos["elbow"][:, 0].tolist() == [
        -0.25,
        2,
        0.5,
    ]
    np.savez(path := tmp_path / "run.npz", Time=TABLE[:, 0], qpos=TABLE[:, 1:3], ctrl=TABLE[:, 3])
    assert_is_the_table(sysid.read_log(path))
    with pytest.raises(kg.FileError, match="No array called 'q1'"):
        sysid.read_log(path, **COLUMNS)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(kg.FileError, match="damaged"):
        sysid.read_log(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("time;q1;q2;u\n0;1;2;3\n1;1,125;2;3\n", "line 3.*thousands"),
        (EUROPEAN.replace("1,125", "1.125"), "line 3.*decimal mark"),
        (CLEAN.replace("1.125", '"1,125"'), "line 3.*decimal mark"),
        (CLEAN.replace(".", ","), "line 2 has 6 fields.*decimal commas"),
        (CLEAN.replace(",1200.5", ""), "line 3 has 3 fields"),
        (CLEAN.replace("1.125", "fault"), "line 3, column 'q1'.*not a number"),
        (CLEAN.replace("q2", "q3"), "line 1: No column called 'q2'"),
        ("time,Q1,q2,u,Q1\n0,1,2,3,4\n", "several columns"),
        (timed("time", ["01/02/2024 10:00"] * 3), "line 2.*ISO dates"),
        (timed("time", [*DATES[:2], "5"]), "line 4.*ISO date"),
        (timed("time [ticks]", "012"), "unknown unit"),
        ("time,q1,q2,u\n", "no rows"),
        ("\n".join(ROWS), "no header"),
        (b"", "no header"),
        (bytes(range(256)), "not text"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(contents, message, tmp_path):
    with pytest.raises(kg.FileError, match=message):
        read(tmp_path, contents)


def test_options_settle_what_a_file_leaves_open(tmp_path):
    text = "time;q\n0;1\n500;1,125\n"
    for decimal, value in ((",", 1.125), (".", 1125)):
        log = read(tmp_path, text, qpos="q", decimal=decimal, time_unit="ms")
        assert (log.time[1], log.qpos[1, 0]) == (0.5, value)
    with pytest.raises(kg.FileError, match="in ms, but time_unit"):
        read(tmp_path, FORMS["unit in brackets"], **COLUMNS, time_unit="s")
    with pytest.warns(kg.KinegradWarning, match="a time or an input is missing"):
        assert len(read(tmp_path, CLEAN.replace("\n0.25", "\n#DIV/0!")).segments) == 2
    with pytest.warns(kg.KinegradWarning, match="cut short"):
        assert_is_the_table(read(tmp_path, CLEAN + "0.75,1"))


def test_faults_in_time_and_values_split_the_log_and_are_reported():
    time = np.array([0, 1, 2, 2, 3, 4, 5, 6, 20, 21, 22, 3, 4, 5.0])
    qpos, ctrl = np.arange(14.0), np.zeros(14)
    qpos[1], ctrl[5] = np.inf, np.nan
    with pytest.warns(kg.KinegradWarning, match=r"row 8 \(20 s\), the samples resume after a gap"):
        log = sysid.Log(time, qpos, ctrl=ctrl)
    runs = [np.nan_to_num(log.qpos[rows, 0], nan=-1).tolist() for rows in log.segments]
    assert runs == [[0, -1, 3, 4], [6, 7], [8, 9, 10], [11, 12, 13]]
    for k, words in enumerate(["input is missing", "repeats", "skipped", "backwards", "gap"]):
        assert words in log.notes[k]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"qpos": np.zeros((2, 5))}, "Transpose"),
        ({"qpos": np.zeros(5), "ctrl": np.zeros(4)}, "last row"),
        ({"ctrl": np.zeros(5)}, "no measurement"),
        ({"qpos": np.zeros(5), "ctrl": np.zeros(5), "torque": np.zeros(5)}, "both"),
    ],
)
def test_a_log_checks_its_arrays(given, message):
    with pytest.raises(kg.ArgumentError, match=message):
        sysid.Log(np.arange(5), **given)


def test_damaged_files_give_a_log_or_our_own_error(tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    forms = [x if isinstance(x, bytes) else x.encode() for x in FORMS.values()]
    for k in range(2000):
        contents = bytearray(forms[k % len(forms)])
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(len(contents))
            contents[at : at + rng.integers(3)] = rng.choice(
                [*b'\0\n\r\t ",;.-#e:[9\xff'], rng.integers(3)
            ).tolist()
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(kg.ArgumentError):
            outcomes.add(len(read(tmp_path, bytes(contents))))
    assert 3 in outcomes


def test_a_gap_in_numbered_columns_is_refused_and_an_unknown_unit_is_noted(tmp_path):
    (path := tmp_path / "run.csv").write_text(CLEAN.replace("q1,q2,u", "qpos0,qpos2,ctrl0"))
    with pytest.raises(kg.FileError, match="qpos0 and qpos2, but none between"):
        sysid.read_log(path)
    path.write_text(CLEAN.replace("q1,q2,u", "qpos0 [rad],qvel0 [m/s],ctrl0 [kN]"))
    with pytest.warns(kg.KinegradWarning, match="unknown unit 'kn'"):
        assert len(sysid.read_log(path).notes) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_short_log_that_a_power_cut_padded_is_read(tmp_path, encoding):
    text = "t,q [°]\n" + "".join(f"{k},{10 * k}\n" for k in range(5))
    (path := tmp_path / "log.csv").write_bytes(text.encode(encoding) + bytes(512))
    with pytest.warns(kg.KinegradWarning, match="cut short"):
        log = sysid.read_log(path, time="t", qpos=["q"])
    np.testing.assert_allclose(log.qpos[:, 0], np.radians(10 * np.arange(5)))
