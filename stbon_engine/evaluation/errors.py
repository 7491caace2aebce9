from stbon_engine.errors import STBoNError


class EvaluationError(STBoNError, ValueError):
    """The questions, the saved recording or the set-up of an evaluation cannot be used."""
