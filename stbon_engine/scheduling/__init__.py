"""Who is in each step: the queue, the requests' branches and drafts, and the prefix cache."""
