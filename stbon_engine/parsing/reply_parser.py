from stbon_engine.results import Chunk


class ReplyParser:
    def fresh(self) -> "ReplyParser":
        return ReplyParser()

    def feed(self, text: str) -> Chunk:
        return Chunk(text=text)

    def finish(self) -> Chunk:
        return Chunk()
