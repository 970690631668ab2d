"""The rule: what may be done about a cut. It depends on how far the turn has gone, never on its cause."""

from enum import Enum, auto

from unbroken.recovery.failures import Reason


class Exposure(Enum):
    """What the client keeps of the attempts so far, and what the provider may have done."""

    NOTHING = auto()
    THINKING = auto()
    RETRACTABLE = auto()  # text, which this client discards when a retry follows
    TEXT = auto()  # text that it keeps, and that an upstream could continue
    COMMITTED = auto()
    PROVIDER_TOOL = auto()


class Remedy(Enum):
    REISSUE = auto()
    SEAL = auto()
    RETRACT = auto()
    CONTINUE = auto()


RULE: dict[Exposure, Remedy | Reason] = {
    Exposure.NOTHING: Remedy.REISSUE,
    Exposure.THINKING: Remedy.SEAL,
    Exposure.RETRACTABLE: Remedy.RETRACT,
    Exposure.TEXT: Remedy.CONTINUE,
    Exposure.COMMITTED: Reason.COMMITTED,
    Exposure.PROVIDER_TOOL: Reason.PROVIDER_TOOL,
}


def obstacle(exposure: Exposure, may_have_acted: bool, can_continue: bool) -> Reason | None:
    """What forbids another attempt, whatever the budgets say. Only a request with side effects can act."""
    remedy = Reason.SIDE_EFFECTS if may_have_acted else RULE[exposure]
    if remedy is Remedy.CONTINUE and not can_continue:
        return Reason.COMMITTED
    return remedy if isinstance(remedy, Reason) else None
