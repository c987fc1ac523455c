"""Traffic profiles: their format, recording them, and making up requests with or without one."""
