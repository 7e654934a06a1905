"""Pictures: 3D replays (docs/replay.md), the live view (docs/tuning.md), plots and HTML reports."""

from kinegrad.view.dashboard.session import LiveView, live
from kinegrad.view.playback import Replay, replay

__all__ = ["LiveView", "Replay", "live", "replay"]
