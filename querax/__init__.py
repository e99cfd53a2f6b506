"""Measures how robust an image classifier is when only its outputs can be seen."""

from querax.answers import Answer
from querax.attack import Attack, Task
from querax.checks import Checks
from querax.control import select, when
from querax.distances import L0, L2, LINF, Distance
from querax.driver import Info, State, ask, init, step, tell
from querax.goals import Goal, targeted, untargeted
from querax.models import HostModel, JaxModel
from querax.result import History, Result
from querax.running import run
from querax.session import Interrupted, Session
from querax.settings import static
from querax.status import Status
from querax.surrogates import Surrogate
from querax.torch_model import TorchModel
from querax.wrapper import Wrapper

__all__ = [
    "L0",
    "L2",
    "LINF",
    "Answer",
    "Attack",
    "Checks",
    "Distance",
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
    "Surrogate",
    "Task",
    "TorchModel",
    "Wrapper",
    "ask",
    "init",
    "run",
    "select",
    "static",
    "step",
    "targeted",
    "tell",
    "untargeted",
    "when",
]
