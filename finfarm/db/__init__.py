"""The results database: models, migrations and queries."""
