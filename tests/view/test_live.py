"""The live view: through its websocket, and with a mouse in headless Chromium."""

import contextlib
import html
import json
import os
import shutil
import signal
import socket
import subprocess
import sys as python
import threading
import time

import jax
import msgspec
import mujoco
import numpy as np
import pytest
import viser
from numpy.testing import assert_allclose
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import kinegrad as kg
from kinegrad import cli, constraints, costs, mpc
from kinegrad.view.dashboard import plant, robot

NAME = '<img src=x onerror=document.title="run">**\'\\'
PUCK = f"""<mujoco><option timestep=".005" gravity="0 0 0"/><worldbody>
    <body name="{html.escape(NAME)}"><joint type="slide" axis="1 0 0" damping="1"/>
      <joint type="slide" axis="0 0 1" damping="1"/><geom size=".2" mass="1"/><site name="puck"/>
    </body></worldbody></mujoco>"""


def load(xml, motors):
    spec = mujoco.MjSpec.from_string(xml)
    for k in motors:
        spec.joints[k].name = spec.joints[k].name or f"joint{k}"
        spec.add_actuator(target=spec.joints[k].name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    return kg.load(spec.compile(), collisions="none")


def pull(sys, state, ctrl, params):
    return state.qpos[1] - params["height"]


pull.__name__ = NAME


@pytest.fixture(scope="module")
def sys():
    return load(PUCK, [0, 1])


def puck_controller(sys, **options):
    """The puck rests where the two pulls on its height balance, at first on its target."""
    cost = costs.reach("puck", [0.3, 0.0, 0.0], [100.0, 0.0, 100.0]) + costs.joint_velocity(1.0)
    cost += costs.residual(pull, {"height": 0.2}, weight=0.0) + costs.effort(1e-3)
    return mpc.Controller(sys, 20, cost=cost, **options)


def until(holds):
    end = time.monotonic() + 30
    while time.monotonic() < end:
        if result := holds():
            return result
        time.sleep(0.02)
    pytest.fail("It never happened.")


def is_at(view, qpos):
    return np.allclose(view.state.qpos, qpos, atol=0.005)


@contextlib.contextmanager
def no_compiling():
    events = []

    def listen(event, *_, **details):
        events.extend([details] * event.startswith("/jax/core/compile"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert events == []


class Visitor:
    """Speaks to a view as its page does."""

    def __init__(self, view, link):
        self.server, self.link = view._page.server, link
        camera = {"wxyz": [1, 0, 0, 0], "position": [0, -1, 0], "look_at": [0, 0, 0], "fov": 1}
        sizes = {"near": 0.1, "far": 9, "image_height": 9, "image_width": 9}
        self.send("ViewerCamera", **camera, **sizes, up_direction=[0, 0, 1])

    def send(self, kind, **fields):
        self.link.send(msgspec.msgpack.encode({"type": f"{kind}Message", **fields}))

    def widgets(self, label):
        found = [*self.server.gui._gui_input_handle_from_uuid.values()]
        return [x for x in found if x.label.partition(": ")[0] == label]

    def set(self, label, value, number=0):
        widget = self.widgets(label)[number]._impl
        self.send("GuiUpdate", uuid=widget.uuid, updates={"value": value})
        if isinstance(value, list) or isinstance(widget.value, str):
            self.send("GuiFormSubmit", uuid=widget.parent_container_id)

    def drag(self, number, **pose):
        handle = [*self.server.scene._handle_from_transform_controls_name.values()][number]
        pose = {"wxyz": handle.wxyz.tolist(), "position": handle.position.tolist()} | pose
        self.send("TransformControlsUpdate", name=handle.name, **pose)


@contextlib.contextmanager
def visit(view, origin=None, host="127.0.0.1"):
    port, version = int(view.url.rpartition(":")[2]), [f"viser-v{viser.__version__}"]
    options = {"subprotocols": version, "max_size": None, "max_queue": None, "proxy": None}
    with (
        socket.create_connection(("127.0.0.1", port)) as own,
        connect(f"ws://{host}:{port}", sock=own, origin=origin or view.url, **options) as link,
    ):
        yield Visitor(view, link)


def test_it_simulates_a_copy_that_follows_every_change_and_compiles_nothing(sys):
    controller = puck_controller(sys)
    with kg.view.live(controller, port=0) as view, no_compiling(), visit(view) as page:
        began, first = time.perf_counter(), float(view.state.time)
        until(lambda: is_at(view, [0.3, 0]))
        assert float(view.state.time) - first < time.perf_counter() - began + 0.1
        page.set(NAME, 2.0)  # from zero to 100
        page.drag(0, position=[-0.1, 0, 0])
        until(lambda: is_at(view, [-0.1, 0.1]))

        controller.tune({"reach.weight": [300.0, 0.0, 300.0]})
        until(lambda: is_at(view, [-0.1, 0.05]) and page.widgets("reach")[0].label == "reach: 300")
        page.set("Pause", True)
        page.set("Reset", True)
        until(lambda: float(view.state.time) == 0)
        page.set("Restore the first values", True)
        page.set("Resume", True)
        until(lambda: is_at(view, [0.3, 0]))
        assert controller.plan is None
        assert f'src="{view.url}"' in view._repr_html_()
    view.close()
    assert not [x for x in threading.enumerate() if x.name.startswith("kinegrad-live")]
    socket.create_server(("127.0.0.1", int(view.url.rpartition(":")[2]))).close()


def test_the_plant_delays_controls_by_the_latency_and_hides_pushes(sys):
    class Ramp(mpc.Controller):
        def __call__(self, state, time):
            assert not np.any(state.xfrc_applied)
            return np.array([1 + 100 * time, 0.0])

        def warmup(self):
            return self

    simulated, states = plant.SimulatedPlant(Ramp(sys, latency=0.0125), sys.state()), []
    simulated.push(1, np.array([0.0, 0.0, 2.0]), 0.02)
    simulated.run(lambda state, _: (states.append(state), len(states) == 4 and simulated.stop()))
    along_x = [0, 0, 0.5, 1, 1.5, 2, 2.5, 3]  # 1, 1, 2, 2, 3, 3, two and a half steps later
    expected = kg.rollout(sys, sys.state(), np.column_stack([along_x, [2] * 4 + [0] * 4]))
    assert_allclose(states[-1].qvel, expected.qvel[-1], atol=1e-12)


def test_feeding_ends_the_simulation_and_the_sliders_tune_the_users_loop(sys):
    controller, state = puck_controller(sys), sys.state()
    with kg.view.live(controller, port=0) as view, visit(view) as page:
        view.feed(state)
        until(lambda: not view._threads[1].is_alive() and page.widgets("Freeze the picture"))
        assert view.state is state
        assert not page.widgets("force [N]")
        page.set("reach.target", [-0.2, 0, 0])
        until(lambda: controller.tunables["reach.target"][0] == -0.2)
        for _ in range(200):
            state = kg.step(sys, state, controller(state))
            view.feed(state)
            time.sleep(0.002)
        assert is_at(view, [-0.2, 0])
        until(lambda: view._page._charts._calls.data[1].max() != 1)
        view.feed(state.replace(qpos=[np.nan, 0]))
        with pytest.raises(kg.ArgumentError, match="qpos has shape"):
            view.feed(kg.load("pendulum").state())

        controller(state, cost=costs.effort(5.0))
        until(lambda: not page.widgets("reach") and page.widgets("effort"))
        assert not page.server.scene._handle_from_transform_controls_name


def test_each_kind_of_value_has_a_widget_and_the_python_reproduces_them():
    sys = load(
        """<mujoco><worldbody><body name="base"><freejoint name="root"/><geom size=".1"/>
        <body name="arm"><joint name="elbow" range="0 90"/><geom size=".1" pos=".2 0 0"/></body>
        </body></worldbody></mujoco>""",
        [1],
    )

    def build():
        path = costs.reference(np.arange(20), np.linspace([0, 0, 0], [1, 0, 0], 20))
        cost = costs.orientation("arm", [1, 0, 0, 0], [1.0, 2.0, 0.0]) + costs.reach("arm", path)
        cost += costs.state(sys.state()) + costs.residual(pull, {"height": 0.0, "count": 3})
        spheres = constraints.clearance([[1, 0, 0], [2, 0, 0]], [0.1, 0.2])
        limits = [spheres, constraints.joint_bounds(-1.0, 1.0, joints="elbow")]
        return mpc.Controller(sys, 5, cost=cost, constraints=limits)

    controller, turn = build(), [0.6, 0.8, 0, 0]
    with kg.view.live(controller, simulate=False, port=0) as view, visit(view) as page:
        assert view.code == "controller.tune({})"
        page.set("orientation", -3.4)
        page.set("orientation", 1.0)
        page.set("[2]", -1.0)
        page.drag(0, wxyz=turn)
        page.drag(1, position=[0, 0, 1])
        page.drag(2, position=[1, 2, 3])
        page.drag(3, wxyz=turn)
        page.drag(5, position=[2, 0.5, 0])
        page.set("elbow", 0.5)
        page.set("constraints.joint_bounds.high", "inf")
        page.set(f"{NAME}.params.height", "1.23456789e-7")
        for label, text in (("constraints.joint_bounds.low", "x"), (f"{NAME}.params.count", "1.5")):
            page.set(label, text)
            until(lambda label=label: html.escape(label) in view._page._refusal.content)
    assert controller.plan is None
    expected = build().tunables | {
        "orientation.weight": [10, 20, 0.2],
        "orientation.target": turn,
        "reach.target.values": np.linspace([0, 0, 1], [1, 0, 1], 20),
        "state.target.qpos": [1, 2, 3, *turn, 0.5],
        "constraints.clearance.center": [[1, 0, 0], [2, 0.5, 0]],
        "constraints.joint_bounds.high": np.inf,
        f"{NAME}.params.height": 1.23456789e-7,
    }
    np.testing.assert_equal(controller.tunables, expected)
    exec(view.code, names := {"controller": build()})
    np.testing.assert_equal(names["controller"].tunables, expected)


def test_the_camera_and_the_floor_travel_with_a_floating_robot():
    sys = kg.load("hopper")
    with kg.view.live(mpc.Controller(sys), simulate=False, port=0) as view, visit(view):
        picture = view._page._picture
        ((floor, _),) = picture._floors
        for x in (50.0, 100.0):
            view.feed(state := sys.state(qpos=[x, 0, 0, 0, 0, 0]))
            until(lambda state=state: view._page._drawn[0] is state)
            assert_allclose(picture._world.position, [-x, 0, 0], atol=1e-9)
            assert abs(floor.position[0] - x) <= floor.section_size


def test_only_its_own_page_on_loopback_is_heard(sys, monkeypatch):
    addresses, bind, tunnels = [], socket.socket.bind, []
    monkeypatch.setattr(socket.socket, "bind", lambda s, to: (addresses.append(to[0]), bind(s, to)))
    monkeypatch.setattr(viser._viser, "ViserTunnel", lambda *args: tunnels.append(args))
    controller = puck_controller(sys)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        taken_port = taken.getsockname()[1]
        with kg.view.live(controller, simulate=False, port=taken_port) as view:
            port = int(view.url.removeprefix("http://127.0.0.1:"))
            assert (set(addresses), port == taken_port) == ({"127.0.0.1"}, False)
            for origin, host in (
                ("https://other.invalid", "127.0.0.1"),
                (f"http://127.0.0.1:{taken_port}", "127.0.0.1"),
                (f"http://other.invalid:{port}", "other.invalid"),
                ("null", "127.0.0.1"),
            ):
                with pytest.raises(ConnectionClosed), visit(view, origin, host) as page:
                    page.set("effort", 1.0)
                    page.link.recv(60)
            with visit(view, f"http://localhost:{port}", "localhost") as page:
                page.link.send(msgspec.msgpack.encode({"type": "ShareUrlRequest"}))
                page.set("reach", 1.0)
                until(lambda: "reach" in view.code)
    assert ("effort" in view.code, tunnels) == (False, [])


def test_errors_in_its_threads_surface_but_never_in_the_control_loop(sys, monkeypatch, capsys):
    monkeypatch.setattr(robot.RobotPicture, "draw", lambda *_: 1 / 0)
    with kg.view.live(puck_controller(sys), simulate=False, port=0) as view, visit(view):
        with pytest.raises(ZeroDivisionError):
            view.wait(60)
        view.feed(sys.state())
        until(lambda: "ZeroDivisionError" in view._page._error.content)
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_plant_that_diverges_waits_for_a_reset(sys):
    with kg.view.live(puck_controller(sys), port=0) as view, visit(view) as page:
        view._plant.push(1, np.array([1e100, 0, 0]), np.inf)
        until(lambda: "diverged" in view._page._status.content)
        assert np.isfinite(view.state.qpos).all()
        page.set("Reset", True)
        until(lambda: "Simulating" in view._page._status.content)


def test_mistakes_name_the_fix(sys, capsys):
    controller = puck_controller(sys)
    for subject, options, message in (
        (sys, {}, "must be an mpc.Controller"),
        (controller, {"port": 70000}, "port must be"),
        (controller, {"state": np.zeros(2)}, "must be a State"),
        (controller, {"state": sys.state(qpos=[np.nan, 0])}, "finite"),
    ):
        with pytest.raises(kg.ArgumentError, match=message):
            kg.view.live(subject, **options)
    for flags, message in (
        (["--port", "0"], "Add --live"),
        (["--live", "--plot", "x.png"], "Drop"),
    ):
        assert cli.main(["plan", "pendulum", *flags]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_serves_a_page(capsys):
    assert cli.main(["plan", "pendulum", "--live", "--port=0", "--seconds=0.2", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["url"] in err


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it sends SIGINT")
def test_a_script_that_ends_keeps_its_view_until_ctrl_c():
    script = """import signal, kinegrad as kg
signal.signal(signal.SIGINT, signal.default_int_handler)
kg.view.live(kg.mpc.Controller(kg.load("pendulum"), 5, background=True), port=0)"""
    with subprocess.Popen([python.executable, "-c", script], stderr=subprocess.PIPE) as child:
        try:
            url = child.stderr.readline().split()[-1]
            assert url + b" until Ctrl-C" in child.stderr.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.5)
            child.send_signal(signal.SIGINT)
            assert (child.stderr.read(), child.wait()) == (b"", 0)
        finally:
            child.kill()


_ON_SCREEN = """point => {
    const {camera, canvas, nodeRefFromName} = window.__viserMutable;
    const world = nodeRefFromName["/world"], box = canvas.getBoundingClientRect();
    const at = world.localToWorld(camera.position.clone().set(...point)).project(camera);
    return [box.x + (1 + at.x) * box.width / 2, box.y + (1 - at.y) * box.height / 2]}"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
@pytest.mark.slow
def test_the_robot_answers_to_the_mouse(sys):
    from playwright.sync_api import sync_playwright

    controller, errors, hosts = puck_controller(sys), [], set()
    with kg.view.live(controller, port=0) as view, sync_playwright() as playwright:
        server = view._page.server
        server.scene.configure_default_lights(cast_shadow=False)  # which software is slow to draw
        server.scene.configure_environment_map(None)
        software = ["--enable-unsafe-swiftshader", "--use-angle=swiftshader"]
        software += ["--disable-accelerated-2d-canvas", "--disable-gpu-compositing"]
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=software
        )
        tab = browser.new_page(viewport={"width": 900, "height": 400})
        tab.set_default_timeout(60_000)
        tab.on("pageerror", errors.append)
        tab.on("request", lambda request: hosts.add(request.url.removeprefix("blob:")[:16]))
        tab.goto(f"{view.url}/?fixedDpr=0.25")
        tab.add_style_tag(content=".mantine-Notification-root {display: none}")
        tab.locator(".u-legend").get_by_text(NAME).first.wait_for()

        def click(name, role="button"):
            tab.get_by_role(role, name=name, exact=True).click()

        def drag(start, end):
            tab.mouse.move(*start)
            tab.mouse.down()
            tab.mouse.move(*end, steps=3)

        def on_screen(*point):
            return tab.evaluate(_ON_SCREEN, point)

        def value(name):
            return controller.tunables[name]

        def is_aimed():
            there = [client.camera.position for client in server.get_clients().values()]
            return there and np.allclose(there[0], server.initial_camera.position, atol=1e-3)

        until(is_aimed)
        tab.screenshot()  # which waits for a frame
        with no_compiling():
            until(lambda: is_at(view, [0.3, 0]))
            arrow = 0.1 * view._page._picture.size  # halfway along the handle's arrow for x
            drag(on_screen(0.3 + arrow, 0, 0), on_screen(arrow, 0, 0))
            tab.mouse.up()
            until(lambda: abs(value("reach.target")[0]) < 0.02)
            until(lambda: is_at(view, value("reach.target")[::2]))

            box = tab.locator(".mantine-Slider-track").nth(2).bounding_box()
            x, y = box["x"], box["y"] + box["height"] / 2
            drag((x + 2, y), (x + 0.85 * box["width"], y))
            tab.mouse.up()
            weight = until(lambda: value(f"{NAME}.weight") * (value(f"{NAME}.weight") > 50))
            rest = [value("reach.target")[0], 0.2 * weight / (100 + weight)]
            until(lambda: is_at(view, rest))

            click("Push", "tab")
            click("Pause")
            tab.get_by_text("Paused at").wait_for()
            paused = view.state
            click("+x")
            until(lambda: view._plant.present_push)
            assert view.state is paused
            speeds, report = [], view._report
            view._report = lambda state, source: (speeds.append(state.qvel), report(state, source))
            click("Resume")
            until(lambda: len(speeds) > 10)
            assert np.array(speeds[:10])[:, 0].max() > 0.02

            tab.get_by_role("checkbox").click()
            tab.mouse.move(*on_screen(rest[0], 0, rest[1]))
            time.sleep(1)  # for the page to hear that the body can be dragged
            drag(on_screen(rest[0] - 0.1, -0.1, rest[1]), on_screen(-0.5, -0.1, rest[1]))
            until(lambda: np.asarray(view.state.qpos)[0] < rest[0] - 0.003)
            tab.mouse.up()
            until(lambda: not view._plant.present_push)

            click("Pause")
            click("Reset")
            tab.get_by_text("Paused at 0.00 s").wait_for()
            assert is_at(view, [0, 0])

        view.feed(sys.state(qpos=[0.25, 0.5]))
        tab.get_by_text("Following your plant").wait_for()
        tab.wait_for_function("""Object.entries(window.__viserMutable.nodeRefFromName).some(
            ([name, node]) => name.includes("img") && node?.position.z == 0.5)""")
        click("Values as Python")
        exec(tab.locator("pre").text_content(), names := {"controller": puck_controller(sys)})
        np.testing.assert_equal(names["controller"].tunables, controller.tunables)
        assert (tab.locator("img[src=x]").count(), tab.title() == "run") == (0, False)
        browser.close()
    assert ({x for x in hosts if x.startswith("http")}, errors) == ({"http://127.0.0.1"}, [])
