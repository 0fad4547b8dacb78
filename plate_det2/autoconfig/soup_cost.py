"""The number of iterations that a model soup takes."""

# Later members start from the first member's weights at this progress. By then the heads' units
# are specialized, without which averaging the weights is meaningless.
BRANCH_FRACTION = 0.4


def get_soup_cost(member_count: int) -> float:
    """Return the length of a run with `member_count` members, as a multiple of one member's."""
    return 1 + (member_count - 1) * (1 - BRANCH_FRACTION)


def get_max_member_count(cost: float) -> int:
    """Return the largest member count, at least 1, whose `get_soup_cost` is within `cost`."""
    return max(1, 1 + int((cost - 1) / (1 - BRANCH_FRACTION)))
