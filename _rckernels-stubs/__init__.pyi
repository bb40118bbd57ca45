from . import bits as bits
from . import head as head
from . import int8 as int8

has_cuda: bool

def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str) -> None: ...
