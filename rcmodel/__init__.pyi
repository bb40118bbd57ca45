from . import attacks as attacks
from . import faults as faults
from . import reliability as reliability
from .errors import InputError as InputError
from .faults import WeightGuard as WeightGuard
