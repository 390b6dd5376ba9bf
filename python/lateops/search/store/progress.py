"""The bar that shows documents being added."""

import threading
from functools import cache
from typing import Any


@cache
def _bar_type() -> Any:
    from tqdm import tqdm  # which would double the time that importing lateops takes

    class Bar(tqdm):
        monitor_interval = 0  # starts no thread

        def show_training(self, done: int, total: int) -> None:
            self.set_postfix_str(f"centroids {done}/{total}" if done < total else "", False)
            self.update(0)

    # tqdm's own lock is a multiprocessing one, and making it fixes the process's start method.
    Bar.set_lock(threading.RLock())
    return Bar


def progress_bar(progress: bool | None) -> Any:
    """With None, it appears only on a terminal, and only once the work has taken a second."""
    when = {"disable": None, "delay": 1} if progress is None else {"disable": not progress}
    return _bar_type()(desc="Adding", unit=" documents", miniters=0, **when)
