"""The batch simulator: many independent runs of one problem, in lockstep."""

from woulda.envs.simulator.base import Options, PythonSimulator, Scenario, Simulator

__all__ = ["Options", "PythonSimulator", "Scenario", "Simulator"]
