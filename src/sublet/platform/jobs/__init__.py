"""Work that outlives a request: the jobs table, the processes that run it, and the chores."""
