"""The REST routes. Each module in ROUTERS has a `router`."""

from finfarm.service.api.routes import dashboard, exchange, farm, find, jobs, results

ROUTERS = [find.router, jobs.router, results.router, exchange.router, farm.router, dashboard.router]
