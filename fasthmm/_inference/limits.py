"""The size past which a result is refused before any work is done."""

from fasthmm._data.checks import MOST_ENTRIES


def require_result_fits(n_rows: int, n_columns: int, what: str) -> None:
    if n_rows * n_columns > MOST_ENTRIES:
        raise ValueError(
            f"{what} would be {n_rows * n_columns:,} numbers, and the limit is "
            f"{MOST_ENTRIES:,} ({8 * MOST_ENTRIES // 2**30} GiB). Ask for fewer"
        )
