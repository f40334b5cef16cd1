"""One agent on one problem: the loop, and what it measures."""

from woulda.experiments.play.runs import Scores, check, play, trace
from woulda.experiments.play.setting import Setting

__all__ = ["Scores", "Setting", "check", "play", "trace"]
