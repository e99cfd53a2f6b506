"""Measures how robust an image classifier is when only its outputs can be seen."""

from querax.answers import Answer
from querax.attack import Attack, Task
from querax.control import select, when
from querax.driver import Info, State, ask, init, step, tell
from querax.goals import Goal, targeted, untargeted
from querax.models import HostModel, JaxModel
from querax.result import History, Result
from querax.session import Interrupted, Session, run
from querax.status import Status

__all__ = [
    "Answer",
    "Attack",
    "Goal",
    "History",
    "HostModel",
    "Info",
    "Interrupted",
    "JaxModel",
    "Result",
    "Session",
    "State",
    "Status",
    "Task",
    "ask",
    "init",
    "run",
    "select",
    "step",
    "targeted",
    "tell",
    "untargeted",
    "when",
]
