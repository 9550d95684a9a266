"""Graphs of real models, through the front end for linalg: `race` times their runs, and `cold` their compiles."""

from dataclasses import dataclass

PEERS = ["xla", "inductor"]


@dataclass(frozen=True)
class Selection:
    graphs: list[str]
    peers: list[str]
    is_small: bool
