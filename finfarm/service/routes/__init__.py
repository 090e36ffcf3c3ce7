"""The REST routes. Each module in ROUTERS has a `router`."""

from finfarm.service.routes import jobs, operations, results

ROUTERS = [jobs.router, results.router, operations.router]
