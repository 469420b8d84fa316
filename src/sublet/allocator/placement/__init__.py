"""Which worker gets a request, and what becomes of those that crash one."""
