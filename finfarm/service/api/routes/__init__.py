"""The REST routes. Each module in ROUTERS has a `router`."""

from finfarm.service.api.routes import dashboard, exchange, jobs, operations, results

ROUTERS = [jobs.router, results.router, exchange.router, operations.router, dashboard.router]
