"""The page: the scene in the middle, the plots on its left, and the controls on its right."""

from __future__ import annotations

import html
import itertools
import time
from typing import Any

import numpy as np

from kinegrad.dynamics.model.state import State
from kinegrad.view.dashboard import charts, weights
from kinegrad.view.dashboard.editor import Guard, ValueEditor
from kinegrad.view.dashboard.handles import TargetHandles
from kinegrad.view.dashboard.plant import SimulatedPlant
from kinegrad.view.dashboard.pushes import add_pushes
from kinegrad.view.dashboard.robot import RobotPicture
from kinegrad.view.dashboard.snippet import tuned_values_call
from kinegrad.view.dashboard.subject import ChangeWatch, Subject, shapes_of
from kinegrad.view.dashboard.targets import TargetWidgets
from kinegrad.view.loopback import LoopbackServer

_PANEL_PERIOD = 0.25  # [s], between updates of the plots and the status
_PLOTS_WIDTH, _CONTROLS_WIDTH = 270, 330  # pixels
_CODE = """<pre style="user-select: all; white-space: pre-wrap; overflow-wrap: anywhere;
    margin: 0 0 1em; font-size: 12px">{}</pre><button onclick="navigator.clipboard.writeText(
    this.previousSibling.textContent).then(() => this.textContent = 'Copied')">Copy</button>"""


def _paragraph(text: str, is_warning: bool = False) -> str:
    """All text reaches the page through this, or as one of viser's labels, which are plain."""
    style = "margin: 0 0.8em 0.5em; font-size: 12px; overflow-wrap: anywhere"
    style += "; color: #d62728" * is_warning
    return f'<p style="{style}">{html.escape(text)}</p>' if text else ""


class LivePage:
    """guard: the context in which to handle what users do."""

    def __init__(
        self,
        controller: Subject,
        start: State,
        plant: SimulatedPlant | None,
        port: int,
        guard: Guard,
    ) -> None:
        self._controller, self._probe, self._plant = controller, controller._probe_(), plant
        self._sys, self._watch = controller.sys, ChangeWatch(self._probe)
        self._editor = ValueEditor(controller, guard)
        self._is_frozen = self._is_fed = False
        self._pace = time.perf_counter(), 0.0, 1.0  # the wall's clock, the plant's, and their ratio
        self._panels_due = 0.0
        self._drawn: tuple[object, ...] = None, None
        self.server = LoopbackServer(port)
        try:
            self._picture = RobotPicture(self.server, self._sys, start, self._probe.horizon)
            self._add_panels()
            self._add_knobs()
            self._picture.aim_camera(self._handles.points)
            self._follow.value = self._picture.follows = not self._handles.points
            if plant is None:
                self._drop_simulation()
        except BaseException:
            self.server.close()
            raise

    def update(
        self, state: State, source: Subject, calls: list[tuple[float, int]], is_simulated: bool
    ) -> None:
        """source: the controller whose plan it is. calls: the duration and health of new ones."""
        if self._plant and not is_simulated:
            self._drop_simulation()
        self._is_fed = self._is_fed or bool(calls)
        probe = source._probe_()
        plan, clock = probe.plan(), probe.clock()
        if calls and clock is not None and not self._is_frozen:
            self._charts.record(clock, plan, calls)
        if not self.server.get_clients():
            return
        if self._watch.has_changed():
            self._show_values()
        push = self._plant.present_push if self._plant else None
        is_new = state is not self._drawn[0] or push is not self._drawn[1]
        if (calls or is_new) and not self._is_frozen:
            self._picture.draw(state, plan and plan.states, push)
            self._handles.move_with_robot()
            self._drawn = state, push
        if (now := time.perf_counter()) >= self._panels_due:
            self._panels_due = now + _PANEL_PERIOD
            self._charts.draw()
            self._show_status(source)

    def show_error(self, error: Exception) -> None:
        text = f"The live view failed. {type(error).__name__}: {error}"
        self._error.content = _paragraph(text, is_warning=True)

    def _add_panels(self) -> None:
        gui: Any = self.server.gui
        handler = self._editor.handler
        gui.configure_theme(show_logo=False, show_share_button=False)
        gui.set_panel_label("kinegrad")
        gui.main_panel.dock_right()
        gui.main_panel.set_width(_CONTROLS_WIDTH)
        gui.add_html(f"<style>{weights.STYLE} {charts.STYLE}</style>")
        self._error, self._status = gui.add_html(""), gui.add_html("")
        self._pause, self._reset = gui.add_button("Pause"), gui.add_button("Reset")
        self._pause.on_click(handler(self._toggle_pause))
        gui.add_button("Values as Python").on_click(handler(self._show_code))
        self._follow = gui.add_checkbox("camera follows", False, visible=bool(self._picture.base))
        self._follow.on_update(
            handler(lambda _: setattr(self._picture, "follows", self._follow.value))
        )

        tabs = gui.add_tab_group()
        self._tabs = [tabs.add_tab("Weights"), tabs.add_tab("Targets")]
        self._folders: list[Any] = []
        if plant := self._plant:
            self._reset.on_click(handler(lambda _: plant.reset()))
            with tabs.add_tab("Push") as self._pushes:
                add_pushes(gui, self._editor, self._sys, self._picture, plant)
        gui.add_divider()
        self._refusal = gui.add_html("")
        restore = gui.add_button("Restore the first values", color="gray")
        restore.on_click(handler(self._restore))

        plots = gui.add_panel()
        health = type(self._controller.health)
        self._charts = charts.Charts(gui, plots.add_tab("Plots"), health, self._probe.dt)
        plots.dock_left()
        plots.set_width(_PLOTS_WIDTH)

    def _add_knobs(self) -> None:
        gui, editor, knobs = self.server.gui, self._editor, self._probe.knobs()
        editor.start_over({name: value for name, (_, value) in knobs.items()})
        self._first_values = editor.values
        self._handles = TargetHandles(self.server.scene, self._picture, editor)
        with self._tabs[0], gui.add_folder(None) as of_weights:
            weights.add_weights(gui, editor, [k for k, (x, _) in knobs.items() if x.is_weight])
        with self._tabs[1], gui.add_folder(None) as of_targets:
            targets = TargetWidgets(gui, editor, self._handles, self._sys, self._picture.size)
            for name, (knob, _) in knobs.items():
                if not knob.is_weight:
                    targets.add(name, knob)
        self._folders = [of_weights, of_targets]
        self._picture.trace({knob.frame for knob, _ in knobs.values() if knob.frame})

    def _show_values(self) -> None:
        with self._editor.lock:
            values = self._controller.tunables
            if shapes_of(values) == shapes_of(self._editor.values):
                self._editor.show(values)
            else:  # a call has brought other terms
                for part in (*self._folders, self._handles):
                    part.remove()
                self._add_knobs()

    def _show_status(self, source: Subject) -> None:
        plant, health = self._plant, source.health
        if plant is None:
            doing = "Following your plant." if self._is_fed else "Waiting for view.feed(state)."
        elif plant.paused:
            doing = f"Paused at {plant.elapsed:.2f} s."
        else:
            doing = f"Simulating, at {plant.elapsed:.1f} s and {self._speed(plant):.0%} speed."
        trouble = f"{plant.failure} Press Reset." if plant and plant.failure else ""
        text = trouble or f"{doing} Health: {health.name}."
        self._status.content = _paragraph(text, is_warning=bool(trouble or health))
        self._refusal.content = _paragraph(self._editor.refusal, is_warning=True)

    def _speed(self, plant: SimulatedPlant) -> float:
        (then, elapsed, speed), now = self._pace, time.perf_counter()
        if now > then + 1:
            if plant.elapsed > elapsed:
                speed = min((plant.elapsed - elapsed) / (now - then), 1.0)
            self._pace = now, plant.elapsed, speed
        return speed

    def _drop_simulation(self) -> None:
        """No button may then seem to stop or move the real plant."""
        with self._editor.lock:
            if self._plant:
                self._pushes.remove()
                for mesh in itertools.chain(*self._picture.meshes.values()):
                    mesh.remove_drag_callback()
            self._plant, self._reset.visible, self._pause.label = None, False, "Freeze the picture"

    def _toggle_pause(self, _: Any) -> None:
        if self._plant:
            self._plant.paused = not self._plant.paused
            self._pause.label = "Resume" if self._plant.paused else "Pause"
        else:
            self._is_frozen = not self._is_frozen
            self._pause.label = f"{'Unfreeze' if self._is_frozen else 'Freeze'} the picture"

    def _restore(self, _: Any) -> None:
        now, names = self._controller.tunables, self._probe.tuned_names()
        first = {k: x for k, x in self._first_values.items() if k in names and k in now}
        self._editor.tune({k: x for k, x in first.items() if not np.array_equal(x, now[k])})

    def _show_code(self, event: Any) -> None:
        gui = event.client.gui
        with gui.add_modal("The tuned values") as modal:
            code = _CODE.format(html.escape(tuned_values_call(self._controller)))
            gui.add_html(f'<div style="margin: 0 0.8em 1em">{code}</div>')
            gui.add_button("Close").on_click(self._editor.handler(lambda _: modal.close()))
