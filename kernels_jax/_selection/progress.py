"""The progress bar of a selection."""

from tqdm import tqdm

_DELAY_SECONDS = 10


def create_progress_bar(description: str, progress: bool | None) -> tqdm:
    """With `progress=None` it appears only in a long run."""
    return tqdm(
        desc=description,
        unit=" sweeps",
        disable=progress is False,
        delay=0 if progress else _DELAY_SECONDS,
        leave=False,
        mininterval=1,
    )
