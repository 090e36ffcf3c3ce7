"""The results database: tables, migrations and queries."""

from finfarm.db import farm
from finfarm.db.campaigns import UNLABELLED
from finfarm.db.connection import Location
from finfarm.db.rows import Card, PerfRow, Tuning
from finfarm.db.store import Store

__all__ = ["UNLABELLED", "Card", "Location", "PerfRow", "Store", "Tuning", "farm"]
