from stbon_engine.strategies.vote import Vote


class Consensus(Vote):
    pass
