"""The paged pool, block tables, states of fixed size and shared prefixes."""
