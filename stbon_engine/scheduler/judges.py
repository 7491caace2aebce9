"""Strategies judge whole answers on threads of their own, so a slow scorer delays no step."""

import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from queue import SimpleQueue
from weakref import WeakValueDictionary

from stbon_engine.scheduler.request import Request

_this_thread = threading.local()


class Judges:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        # A caller's function need not be thread-safe. A bound method's lock is its object's.
        self._locks: WeakValueDictionary[int, threading.Lock] = WeakValueDictionary()
        self._verdicts: SimpleQueue[tuple[Request, BaseException | None]] = SimpleQueue()

    @property
    def is_this_thread(self) -> bool:
        return getattr(_this_thread, "judges", None) is self

    def start(self, request: Request) -> None:
        """Advance its race. It takes no step until `verdicts` gives it back."""
        assert request.race is not None
        race, function = request.race, request.race.strategy.user_function
        owner = id(getattr(function, "__self__", function))
        turn = (
            nullcontext() if function is None else self._locks.setdefault(owner, threading.Lock())
        )

        def judge() -> None:
            _this_thread.judges, failure = self, None
            try:
                with turn:
                    if not request.is_retired:
                        race.advance()
            except BaseException as error:
                failure = error
            self._verdicts.put((request, failure))
            self._wake()

        threading.Thread(target=judge, name="stbon-judge", daemon=True).start()
        request.is_being_judged = True

    def verdicts(self) -> Iterator[tuple[Request, BaseException | None]]:
        while not self._verdicts.empty():
            request, failure = self._verdicts.get()
            request.is_being_judged = False
            yield request, failure
