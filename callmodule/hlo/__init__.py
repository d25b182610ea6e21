"""HLO modules as graphs of computations: order, add, remove, clone, replace and print."""

from callmodule._formats.hlo.module import Computation, Instruction, Module

__all__ = ["Computation", "Instruction", "Module"]
