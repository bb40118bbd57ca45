from .epsilon import parse_epsilon as parse_epsilon
from .gradient import fgsm as fgsm
from .gradient import perturb as perturb
from .gradient import pgd as pgd
from .registry import ATTACKS as ATTACKS
from .result import AttackResult as AttackResult
from .result import Outcome as Outcome
from .verdict import CanReject as CanReject
