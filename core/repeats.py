"""When a warning that repeats is worth showing again."""


def is_worth_telling(before: int, now: int) -> bool:
    """Whether a count has just passed 1, 10, 100 and so on."""
    return len(str(now).lstrip("0")) > len(str(before).lstrip("0"))
