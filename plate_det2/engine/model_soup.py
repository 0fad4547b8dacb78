"""A model soup (Wortsman et al. 2022): short runs that branch from one point and are averaged.

With few annotations, one long run overfits. Short runs make different errors, and the mean of
their weights is more accurate than any one of them.
"""

import copy
from typing import Any

from torch import nn

from plate_det2.autoconfig.soup_cost import BRANCH_FRACTION, get_soup_cost
from plate_det2.utils.stored_keys import reject_unknown_keys


class ModelSoupSchedule:
    """Divides a run among the members, and resets the weights when a member starts.

    Attributes:
        member_index: The current member, from 0.
        member_progress: Its progress, up to 1. Later members start at `BRANCH_FRACTION`.
    """

    def __init__(self, model: nn.Module, member_count: int) -> None:
        self.model, self.member_count = model, member_count
        self.member_index, self.member_progress = 0, 0.0
        self._branch_state: dict[str, Any] = {}

    def update(self, progress: float) -> None:
        """Move to `progress` of the whole run, and load the branch's weights for a new member."""
        position = progress * get_soup_cost(self.member_count)
        if self.member_count > 1 and position >= BRANCH_FRACTION and not self._branch_state:
            self._branch_state = copy.deepcopy(self.model.state_dict())
        index = int((position - BRANCH_FRACTION) / (1 - BRANCH_FRACTION))
        index = min(max(0, index), self.member_count - 1)
        if index > self.member_index:
            self.model.load_state_dict(self._branch_state)
        self.member_index, self.member_progress = index, position - index * (1 - BRANCH_FRACTION)

    def state_dict(self) -> dict[str, Any]:
        """Return the state under its checkpoint keys."""
        return {"index": self.member_index, "fork": self._branch_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        reject_unknown_keys(state, self.state_dict(), "The checkpoint's model soup state")
        self.member_index, self._branch_state = state["index"], state["fork"]
