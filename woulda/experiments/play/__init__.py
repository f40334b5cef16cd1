"""One agent on one problem: the loop, and what it measures."""

from woulda.experiments.play.loop import Scores, check, play
from woulda.experiments.play.setting import Setting
from woulda.experiments.play.trace import trace

__all__ = ["Scores", "Setting", "check", "play", "trace"]
