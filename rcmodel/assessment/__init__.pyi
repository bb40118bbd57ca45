from .results import StressResults as StressResults
from .scenarios import SCENARIOS as SCENARIOS
from .sizes import Sizes as Sizes
from .stressing import stress as stress
from .tuning import tune as tune
