"""The REST routes. Each module in ROUTERS has a `router`."""

from finfarm.service.api.routes import dashboard, exchange, find, jobs, operations, results

ROUTERS = [find.router, jobs.router, results.router, exchange.router, operations.router, dashboard.router]
