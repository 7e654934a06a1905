"""Pictures of motion. See docs/replay.md."""

from kinegrad.view.playback import Replay, replay

__all__ = ["Replay", "replay"]
