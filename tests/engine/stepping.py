"""Step an engine's scheduler by hand, so that a test decides what is in each step."""

from contextlib import contextmanager

import torch

from stbon_engine import RequestOptions
from stbon_engine.stream import OutputStream


class Stepper:
    def __init__(self, engine):
        self.engine, self.scheduler = engine, engine._worker.scheduler
        self.queues = self.scheduler.queues

    def start(self, prompt, *, streamed=False, picker=None, **options):
        generation = OutputStream(streamed=streamed)
        self.engine.start(generation, prompt, RequestOptions(**options), picker)
        return generation

    @torch.inference_mode()
    def step(self, count=1):
        for _ in range(count):
            self.scheduler.step()

    @property
    def held_bytes(self):
        return sum(request.cache.nbytes for request in self.queues.running)

    def finish(self):
        """Returns the number of steps that it took."""
        steps = 0
        while self.queues.busy:
            self.step()
            steps += 1
        return steps


@contextmanager
def stepping(engine):
    with engine._worker._wake:  # The worker cannot wake while this is held.
        stepper = Stepper(engine)
        yield stepper
        stepper.finish()
