"""Statistics of a list of numbers."""


def mean(values: list[int]) -> float:
    return sum(values) / len(values)


def median(values: list[int]) -> float:
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2


def spread(values: list[int]) -> int:
    return max(values) - min(values)


def running_totals(values: list[int]) -> list[int]:
    return [sum(values[: index + 1]) for index in range(len(values))]
