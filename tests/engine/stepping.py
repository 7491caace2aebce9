"""Step an engine's loop by hand, so that a test decides what is in each step."""

from contextlib import contextmanager

from stbon_engine import RequestOptions
from stbon_engine.stream import OutputStream


class Stepper:
    def __init__(self, engine, loop):
        self.engine, self.loop = engine, loop
        self.queues, self.cache = loop.queues, loop.runner.cache

    def start(self, prompt, *, streamed=False, picker=None, **options):
        stream = OutputStream(streamed=streamed)
        self.engine.start(stream, prompt, RequestOptions(**options), picker)
        return stream

    def step(self, count=1):
        for _ in range(count):
            self.loop.step()

    def finish(self):
        """Returns the number of steps that it took."""
        steps = 0
        while self.queues.busy:
            if self.loop.step():
                steps += 1
            elif self.queues.busy:
                self.loop.wake.wait(0.01)
                self.loop.wake.clear()
        return steps

    def is_running(self, stream):
        return any(r.stream is stream for r in (*self.queues.running, *self.queues.waiting))


@contextmanager
def stepping(engine):
    with engine.paused() as loop:
        stepper = Stepper(engine, loop)
        yield stepper
        stepper.finish()


def forward_passes(engine):
    """A list that gets, for each pass through the layers from now on, its number of rows."""
    passes = []
    run_layers = engine.runner.run_layers

    def counted(flat):
        if flat.tokens:
            passes.append(len(flat.tokens))
        return run_layers(flat)

    engine.runner.run_layers = counted
    return passes
