"""A token's budget: so many of a model's tokens for each day, which begins at midnight UTC."""

import re

DAY_SECONDS = 86400
_FACTORS = {"": 1, "K": 10**3, "M": 10**6}


def parse_budget(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12})([KM]?)", text.upper())
    if not match or not int(match[1]):
        raise ValueError(
            f"{text!r} is not a budget; write a number of tokens above 0, like 50000, 500k or 2M"
        )
    return int(match[1]) * _FACTORS[match[2]]


def day_of(moment: float) -> int:
    return int(moment // DAY_SECONDS)


def explain_spent(budget: int, spent: int) -> str:
    return (
        f"this token's budget of {budget:,} tokens a day is used up ({spent:,} today). It starts "
        "again at midnight UTC, or the server's owner can raise the token's `budget`."
    )
