"""Users' functions: traced, run on host blocks, and the records that plain Python yields."""
