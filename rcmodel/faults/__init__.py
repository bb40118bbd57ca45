"""Memory faults in any `torch.nn.Module`: inject them, measure what they do, and repair them."""

from rcmodel.faults.bit_layout import bit_fields
from rcmodel.faults.campaigns import campaign
from rcmodel.faults.fault_models import BitErrorRate, BitFlips, Burst, ChosenBits, Fault, FaultRate, StuckAt
from rcmodel.faults.flips import Flip
from rcmodel.faults.guard import GuardReport, WeightGuard
from rcmodel.faults.injection import Injection, Injector, inject
from rcmodel.faults.outcomes import CampaignResult, Outcomes, Proportion, Trial
from rcmodel.faults.tensors import named_tensors
from rcmodel.faults.transient import OutputInjection, inject_output
from rcmodel.faults.worst_bit_search import WorstBits

__all__ = [
    "BitErrorRate",
    "BitFlips",
    "Burst",
    "CampaignResult",
    "ChosenBits",
    "Fault",
    "FaultRate",
    "Flip",
    "GuardReport",
    "Injection",
    "Injector",
    "Outcomes",
    "OutputInjection",
    "Proportion",
    "StuckAt",
    "Trial",
    "WeightGuard",
    "WorstBits",
    "bit_fields",
    "campaign",
    "inject",
    "inject_output",
    "named_tensors",
]
